#pragma once

#include <Python.h>

#include <new>

#include "common/error.hpp"

// Turns the C++ exception in flight into one of wholestore.errors, with its text.
inline void raise_error() {
  const auto raise = [](const char* name, const char* message) {
    PyObject* errors = PyImport_ImportModule("wholestore.errors");
    PyObject* type = errors ? PyObject_GetAttrString(errors, name) : nullptr;
    if (type != nullptr) PyErr_SetString(type, message);
    Py_XDECREF(type);
    Py_XDECREF(errors);
  };
  try {
    throw;
  } catch (const wholestore::Error& error) {
    using Kind = wholestore::Error::Kind;
    raise(error.kind() == Kind::bad_id          ? "InvalidIdError"
          : error.kind() == Kind::bad_value     ? "InvalidValueError"
          : error.kind() == Kind::out_of_memory ? "OutOfMemoryError"
                                                : "BackendError",
          error.what());
  } catch (const std::bad_alloc&) {
    raise("OutOfMemoryError", "the host is out of memory");
  } catch (const std::exception& error) {
    raise("BackendError", error.what());
  }
}
