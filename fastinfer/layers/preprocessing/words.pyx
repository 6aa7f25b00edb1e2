# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# cython: binding=False, freethreading_compatible=True
"""Looks tokens up in a vocabulary without making a Python object of each.

Each class does what its function `plain` does. A pickle, as in an exported wheel, holds only that function.
"""

cimport cython
cimport numpy as np
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp

import os
from functools import partial

import numpy

np.import_array()

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object)

cdef enum:
    DROPPED = 256  # what becomes of a byte, if not another byte
    SPACE = 257
    SHORT = 7  # bytes. The key of such a token is the token itself


cdef struct Slot:
    uint64_t key  # 0 if the slot is free
    int64_t number
    const char *token
    Py_ssize_t size


cdef class Numberer:
    cdef Slot *slots  # a hash table with linear probing, at most half full
    cdef int bits
    cdef uint64_t factor  # random, so that no vocabulary can be made to collide
    cdef object plain, keep_alive

    def __init__(self, plain, known):
        self.bits, self.factor = (2 * len(known) + 1).bit_length(), int.from_bytes(os.urandom(8)) | 1
        cdef bytearray memory = bytearray(sizeof(Slot) << self.bits)
        self.plain, self.slots, self.keep_alive = plain, <Slot *><char *>memory, (memory, list(known))
        cdef bytes token
        cdef uint64_t key
        for token, number in known.items():
            key = self.key_of(token, len(token))
            self.find(token, len(token), key)[0] = Slot(key, number, token, len(token))

    def __reduce__(self):
        return partial, (self.plain,)

    @cython.final
    cdef inline uint64_t key_of(self, const char *token, Py_ssize_t size) noexcept:
        cdef uint64_t key = 1, factor = 256 if size <= SHORT else self.factor
        for i in range(size):
            key = key * factor + <unsigned char>token[i]
        return key if size <= SHORT else key | 1ULL << 63

    @cython.final
    cdef inline Slot *find(self, const char *token, Py_ssize_t size, uint64_t key) noexcept:
        """The slot that holds the token, or else the free one where it would go."""
        cdef uint64_t place = key * self.factor >> 64 - self.bits
        cdef Slot *slot = &self.slots[place]
        while slot.key and (slot.key != key or size > SHORT and (slot.size != size or memcmp(slot.token, token, size))):
            place = place + 1 & (1ULL << self.bits) - 1
            slot = &self.slots[place]
        return slot


@cython.final
cdef class TokenNumberer(Numberer):
    """From an array of strings or bytes to their ids."""

    cdef object unknown

    def __init__(self, plain, known, unknown):
        """`unknown` is the id of all other tokens, or a function that gives each its own."""
        Numberer.__init__(self, plain, known)
        self.unknown = unknown

    def __call__(self, np.ndarray tokens):
        cdef np.ndarray ids = numpy.empty_like(tokens, numpy.int64, "C")
        cdef int64_t *place = <int64_t *>ids.data
        cdef const char *token
        cdef Py_ssize_t size
        cdef Slot *slot
        cdef bint is_one_id = type(self.unknown) is int
        cdef list items = tokens.ravel().tolist()
        for i in range(len(items)):
            item = items[i]
            if type(item) is bytes:
                token, size = <bytes>item, len(<bytes>item)
            elif type(item) is str and PyUnicode_IS_ASCII(item):
                token = PyUnicode_AsUTF8AndSize(item, &size)
            elif type(item) is str and (<str>item).isprintable():  # so it has no lone surrogate
                item = (<str>item).encode()
                token, size = <bytes>item, len(<bytes>item)
            else:
                return self.plain(tokens)
            slot = self.find(token, size, self.key_of(token, size))
            place[i] = slot.number if slot.key else self.unknown if is_one_id else self.unknown(token[:size])
        return ids


@cython.final
cdef class WordNumberer(Numberer):
    """From samples of texts to the ids of their words in a line, and how many each sample has."""

    cdef int[256] fates
    cdef int64_t unknown, length

    def __init__(self, plain, known, int64_t unknown, standardize, length):
        """`standardize` must go byte by byte. A sample's words beyond `length` are left out."""
        Numberer.__init__(self, plain, known)
        self.unknown, self.length = unknown, 2**62 if length is None else length
        for byte in range(256):
            result = standardize(bytes([byte]))
            self.fates[byte] = SPACE if result.isspace() else result[0] if result else DROPPED

    def __call__(self, list samples):
        cdef bytes text
        cdef Py_ssize_t most = 0, longest = 0, row = 0, found = 0, first
        for sample in samples:
            for text in sample:
                most += min((len(text) + 1) // 2, self.length)
                longest = max(longest, len(text))
        cdef np.ndarray ids = numpy.empty(most, numpy.int64), counts = numpy.empty(len(samples), numpy.int64)
        cdef bytearray word = bytearray(longest + 1)
        for sample in samples:
            first = found
            for text in sample:
                found += self.read(text, len(text), word, <int64_t *>ids.data + found, self.length - (found - first))
            (<int64_t *>counts.data)[row] = found - first
            row += 1
        return ids[:found], counts

    cdef Py_ssize_t read(self, const char *text, Py_ssize_t size, char *word, int64_t *ids, int64_t most) noexcept:
        cdef Py_ssize_t i, found = 0, letters = 0
        cdef uint64_t key = 1  # of the word so far, while that is short
        cdef int fate
        cdef Slot *slot
        for i in range(size + 1):
            fate = SPACE if i == size else self.fates[<unsigned char>text[i]]
            if fate < DROPPED:
                word[letters] = <char>fate
                letters, key = letters + 1, key << 8 | fate
            elif fate == SPACE and letters:
                if found == most:
                    break
                slot = self.find(word, letters, key if letters <= SHORT else self.key_of(word, letters))
                ids[found] = slot.number if slot.key else self.unknown
                found, letters, key = found + 1, 0, 1
        return found
