#include "common/error.hpp"

#include <cerrno>
#include <system_error>

namespace wholestore {

void throw_bad_id(int64_t id, int64_t rows) {
  std::string message =
      "id " + std::to_string(id) + " is out of range for " + std::to_string(rows) + " rows";
  if (rows > 0) message += "; valid ids are 0 to " + std::to_string(rows - 1);
  if (id < 0) message += " (negative ids do not wrap; gather takes skip_negative=True)";
  throw Error(Error::Kind::bad_id, message);
}

void throw_system_error(const std::string& action) {
  const int code = errno;
  std::string message = "could not " + action + ": " + std::generic_category().message(code);
  if (code == EMFILE) message += "; raise the limit with `ulimit -n`";
  const bool memory = code == ENOMEM || code == ENOSPC;
  throw Error(memory ? Error::Kind::out_of_memory : Error::Kind::backend, message);
}

}  // namespace wholestore
