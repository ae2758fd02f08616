#include "primserve.h"

const ps_version_t* ps_version() {
  static const ps_version_t version = {PS_MAJOR, PS_MINOR, PS_PATCH, PS_COMMIT};
  return &version;
}
