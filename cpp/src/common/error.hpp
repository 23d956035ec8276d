#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace wholestore {

// The one exception that the core throws. The bindings choose a Python class by its kind.
class Error : public std::runtime_error {
 public:
  enum class Kind { bad_id, bad_value, out_of_memory, backend };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

[[noreturn]] void throw_bad_id(int64_t id, int64_t rows);

// Reports the system call that has just failed, with errno's text.
[[noreturn]] void throw_system_error(const std::string& action);

}  // namespace wholestore
