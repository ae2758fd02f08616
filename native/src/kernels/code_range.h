// The build puts this before every kernel file. It records where the file's machine code begins
// and ends, for ps_set_jit_dump: the linker lays subsection 1 after all that the compiler emits.
#pragma once

#ifdef __ELF__
asm(".pushsection .text, 0\n"
    ".Lps_code_begin:\n"
    ".subsection 1\n"
    ".Lps_code_end:\n"
    ".popsection\n"
    ".pushsection ps_kernel_code, \"aw\"\n"
    ".balign 8\n"
    ".dc.a .Lps_code_begin, .Lps_code_end\n"
    ".popsection");
#endif
