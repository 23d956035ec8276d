"""Noticing that users have assigned to any of many objects, without running Python for each."""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.ref cimport PyObject


cdef class Snapshot:
    """What some dicts hold under some keys, and some attributes are. It keeps all of them alive.

    `entries` are pairs of a dict and a key, and `attributes` pairs of an object and a name.
    """

    cdef list entries, attributes  # each pair, and then its value

    def __init__(self, entries, attributes=()):
        self.entries, self.attributes = [], []
        for holder, key in entries:
            self.entries += holder, key, value_in(holder, key)
        for holder, name in attributes:
            self.attributes += holder, name, getattr(holder, name, None)

    @cython.boundscheck(False)
    @cython.wraparound(False)
    def is_current(self):
        """Whether each is still the same object. One that is missing counts as None."""
        cdef list entries = self.entries, attributes = self.attributes
        cdef Py_ssize_t n
        for n in range(0, len(entries), 3):
            if value_in(entries[n], entries[n + 1]) is not entries[n + 2]:
                return False
        for n in range(0, len(attributes), 3):
            if getattr(attributes[n], attributes[n + 1], None) is not attributes[n + 2]:
                return False
        return True


def same_objects(list these, list those):
    if len(these) != len(those):
        return False
    cdef Py_ssize_t n
    for n in range(len(these)):
        if these[n] is not those[n]:
            return False
    return True


cdef inline object value_in(holder, key):
    cdef PyObject* found = PyDict_GetItemWithError(holder, key)
    return None if found == NULL else <object>found
