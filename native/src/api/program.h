/* Programs: plans whose sizes are expressions, which one call turns into a plan for given sizes.
 *
 * This header is private to the Python package, which builds the tables below and owns them. It is
 * not installed, it may change in any release, and the tables' indices are trusted.
 */
#ifndef PRIMSERVE_PROGRAM_H
#define PRIMSERVE_PROGRAM_H

#include "primserve.h"

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#pragma GCC visibility push(default)
#endif

typedef enum {
  ps_size_free,     /* free size number a */
  ps_size_constant, /* a itself. In the other rules, a and b are the indices of earlier sizes */
  ps_size_add,
  ps_size_multiply,
  ps_size_floor_divide, /* 0 if b is 0 */
  ps_size_min,
  ps_size_max,
  ps_size_broadcast, /* b if a is 1, and otherwise a */
  ps_size_differs,   /* -1 if they do, and otherwise 0 */
} ps_size_op_t;

typedef struct {
  int64_t op; /* a ps_size_op_t */
  int64_t a, b;
} ps_size_rule_t;

typedef enum {
  ps_operand_literal, /* an integer, an address, or the bits of a double */
  ps_operand_size,    /* the size with this index */
  ps_operand_address, /* the address of this byte of the recipe's frame */
  ps_operand_word,    /* the contents of this word of the frame */
} ps_operand_kind_t;

typedef struct {
  int64_t kind; /* a ps_operand_kind_t */
  int64_t value;
} ps_operand_t;

typedef struct {
  int64_t function; /* from ps_program_find_function */
  int64_t first_operand, end_operand;
} ps_call_t;

/* The calls that make one primitive. They keep their descriptors and handles in a frame of 64-bit
 * words, which begins as zeros. Those from `first_cleanup` on are made even after a failure. */
typedef struct {
  int64_t first_call, first_cleanup, end_call;
  int64_t frame_words;
  int64_t result; /* the word that receives the primitive */
  int64_t step;   /* the first that runs it */
} ps_recipe_t;

/* A part of the arena. Slots are in the order of their first steps. */
typedef struct {
  int64_t size; /* the index of its size in bytes */
  int64_t first_step, last_step;
} ps_slot_t;

typedef struct {
  ps_binding_t binding;
  int64_t offset; /* the index of a size that is added to the binding's offset */
  int64_t slot;   /* whose place in the arena is added too, or -1 */
} ps_program_binding_t;

typedef struct {
  size_t nsizes, nconditions, nrecipes, nsteps, nslots, nbindings;
  const ps_size_rule_t* sizes;
  const int64_t* conditions; /* the indices of sizes that must not be negative */
  const ps_operand_t* operands;
  const ps_call_t* calls;
  const ps_recipe_t* recipes;
  const int64_t* steps; /* the recipe of each */
  const ps_slot_t* slots;
  const ps_program_binding_t* bindings;
} ps_program_t;

/* The number by which a call names this function of the library, or -1 if it returns no status. */
int64_t ps_program_find_function(const void* function);

/* For recipes that fill in an array or a field. The value must fit in 1, 4 or 8 bytes. */
ps_status_t ps_program_store(void* to, int64_t value, size_t bytes);

/* `sizes` receives each of the program's sizes, as INT64_MIN if it has more than 64 bits, and then
 * the bytes of the arena. `earlier` is NULL, or another plan of this program that lends the
 * primitives whose sizes are the same. `failed_step` is set if a primitive cannot be made. */
ps_status_t ps_program_reshape(ps_plan_t* plan, const ps_program_t* program, const uint64_t* free,
                               int64_t* sizes, const_ps_plan_t earlier,
                               const int64_t* earlier_sizes, int64_t* failed_step);

/* Describes the primitive of one step. */
ps_status_t ps_program_describe_step(ps_primitive_desc_t* primitive_desc, const_ps_plan_t plan,
                                     size_t step);

/* What the plans that this thread has run since its last call have taken: `seconds`, and the same
 * with each step's multiplied by the threads that it could use. */
typedef struct {
  double seconds, thread_seconds;
} ps_usage_t;
ps_usage_t ps_program_take_usage(void);

/* Until the log is taken, this thread runs all the tasks of its parallel regions itself, and times
 * them. The log has an entry for each region: its threads, its number of tasks, and the seconds of
 * each. After each step it has 0, 1 and the step's seconds. It lasts until the next recording. */
ps_status_t ps_program_record_regions(void);
const double* ps_program_take_regions(size_t* count);

#if defined(__GNUC__)
#pragma GCC visibility pop
#endif

#ifdef __cplusplus
}
#endif

#endif
