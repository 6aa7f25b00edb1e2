# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# cython: binding=False, freethreading_compatible=True
"""Looks tokens up in a vocabulary without making a Python object of each.

Each class does what its function `plain` does. A pickle, as in an exported wheel, holds only that function.
"""

cimport cython
cimport numpy as np
from cpython.object cimport PyObject
from libc.stdint cimport INT64_MIN, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy

import os
from functools import partial

import numpy

np.import_array()

cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object)
    void *PyUnicode_DATA(object)
    Py_ssize_t PyUnicode_GET_LENGTH(object)

cdef extern from *:
    """
    #if defined(__GNUC__) || defined(__clang__)
    #define prefetch __builtin_prefetch
    #elif defined(_M_X64)
    #include <xmmintrin.h>
    #define prefetch(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
    #else
    #define prefetch(address) ((void)(address))
    #endif
    """
    void prefetch(const void *address)

cdef enum:
    WINDOW = 16  # bytes. A shorter token is its own key
    GROUP = 64  # tokens that wait for memory together

# From position n on, this keeps the last n bytes of a window.
cdef bytes MASKS = bytes(WINDOW) + b"\xff" * WINDOW


cdef struct Token:
    const char *start
    Py_ssize_t size
    # Its key is the window that ends with it. Its lowest byte is the size, or 255 if `head` is a hash.
    uint64_t head
    uint64_t tail


cdef struct Entry:
    Token token
    int64_t number


cdef struct Fate:  # what becomes of a byte of text. If it is neither a letter nor a space, it is dropped
    uint8_t letter
    uint8_t is_letter
    uint8_t is_space
    uint8_t unused  # four bytes are quicker to index


cdef inline uint64_t eight_bytes(const char *start) noexcept:
    cdef uint64_t word
    memcpy(&word, start, 8)
    return word


cdef inline bint are_equal(const Token *a, const Token *b) noexcept:
    if a.tail != b.tail or a.head != b.head:
        return False
    return a.size < WINDOW or a.size == b.size and not memcmp(a.start, b.start, a.size)


cdef class Numberer:
    """A hash table, whose time would mostly go into cache misses and into branches on a token's size.

    So it looks tokens up in groups, and reads a whole window for each, which may start before the token. The
    header of a `bytes` or a `str` is large enough for that.
    """

    # In the vocabulary's order, so that frequent tokens lie together. Entry 0 is for unknown tokens.
    cdef Entry *entries
    cdef uint32_t *slots  # the numbers of entries. Probing is linear, and three quarters or more are 0
    cdef int bits
    cdef uint64_t factor  # random, so that no vocabulary can be made to collide
    cdef object plain, keep_alive

    def __init__(self, plain, known):
        self.bits, self.factor = (4 * len(known) + 1).bit_length(), int.from_bytes(os.urandom(8)) | 1
        cdef bytearray entries = bytearray(sizeof(Entry) * (len(known) + 1))
        cdef bytearray slots = bytearray(sizeof(uint32_t) << self.bits)
        self.entries, self.slots = <Entry *><char *>entries, <uint32_t *><char *>slots
        self.plain, self.keep_alive = plain, (entries, slots, list(known))
        cdef Entry *entry = self.entries
        cdef bytes token
        for token, number in known.items():
            entry += 1
            entry.token.start, entry.token.size, entry.number = token, len(token), number
            place = self.probe(&entry.token, self.first_place(&entry.token))
            self.slots[place] = <uint32_t>(entry - self.entries)

    def __reduce__(self):
        return partial, (self.plain,)

    @cython.final
    cdef inline uint64_t mixed(self, uint64_t state, uint64_t more) noexcept:
        return (state ^ state >> 32 ^ more) * self.factor

    @cython.final
    cdef inline uint64_t first_place(self, Token *token) noexcept:
        """Where the search for a token starts. This fills in its key."""
        cdef const char *window = token.start + token.size - WINDOW
        cdef const char *mask = MASKS
        cdef Py_ssize_t i
        if token.size < WINDOW:
            token.head = eight_bytes(window) & eight_bytes(mask + token.size) | token.size
            token.tail = eight_bytes(window + 8) & eight_bytes(mask + token.size + 8)
        else:
            token.head, token.tail = token.size, eight_bytes(window + 8)
            for i in range(0, token.size - 8, 4):
                token.head = self.mixed(token.head, <uint32_t>eight_bytes(token.start + i))
            token.head |= 255
        return self.mixed(self.mixed(0, token.tail), token.head) >> 64 - self.bits

    @cython.final
    cdef inline uint64_t probe(self, const Token *token, uint64_t place) noexcept:
        """The place of the token's slot, or else of the free one where it would go."""
        while self.slots[place] and not are_equal(token, &self.entries[self.slots[place]].token):
            place = place + 1 & (1ULL << self.bits) - 1
        return place

    @cython.final
    cdef inline void look_up(self, Token *group, Py_ssize_t count, int64_t *ids) noexcept:
        cdef uint64_t[GROUP] places
        cdef Py_ssize_t i
        for i in range(count):
            places[i] = self.first_place(&group[i])
            prefetch(&self.slots[places[i]])
        for i in range(count):
            prefetch(&self.entries[self.slots[places[i]]].token.head)
            prefetch(&self.entries[self.slots[places[i]]].number)
        for i in range(count):
            ids[i] = self.entries[self.slots[self.probe(&group[i], places[i])]].number


@cython.final
cdef class TokenNumberer(Numberer):
    """From an array of strings or bytes to their ids."""

    cdef object unknown  # it is called where a lookup gives INT64_MIN

    def __init__(self, plain, known, unknown):
        """`unknown` is the id of all other tokens, or a function that gives each its own."""
        Numberer.__init__(self, plain, known)
        self.unknown, self.entries[0].number = unknown, INT64_MIN if callable(unknown) else unknown

    def __call__(self, np.ndarray tokens):
        cdef np.ndarray items = numpy.asarray(tokens, object, "C")
        cdef np.ndarray result = numpy.empty_like(tokens, numpy.int64, "C")
        cdef PyObject **addresses = <PyObject **>items.data
        cdef int64_t *ids = <int64_t *>result.data
        cdef Py_ssize_t first = 0, i, count, total = np.PyArray_SIZE(items)
        cdef Token[GROUP] group
        cdef list keep_alive = [None] * min(GROUP, total)
        while count := min(GROUP, total - first):
            for i in range(count):  # an object's type, and where a short string's letters are
                prefetch(addresses[first + i])
                prefetch(<void *>(<uintptr_t>addresses[first + i] + 48))
            for i in range(count):
                item = <object>addresses[first + i] if addresses[first + i] else None
                if type(item) is str and PyUnicode_IS_COMPACT_ASCII(item):
                    group[i].start, group[i].size = <char *>PyUnicode_DATA(item), PyUnicode_GET_LENGTH(item)
                elif (item := in_utf8(item)) is not None:
                    group[i].start, group[i].size = <bytes>item, len(<bytes>item)
                else:
                    return self.plain(tokens)
                keep_alive[i] = item
            self.look_up(group, count, ids + first)
            for i in range(count):
                if ids[first + i] == INT64_MIN:
                    ids[first + i] = self.unknown(group[i].start[: group[i].size])
            first += count
        return result


cdef bytes in_utf8(item):
    """None for anything but exactly `bytes`, or a `str` of Unicode."""
    try:
        return item if type(item) is bytes else (<str>item).encode() if type(item) is str else None
    except UnicodeEncodeError:
        return None


@cython.final
cdef class WordNumberer(Numberer):
    """From samples of texts to the ids of their words in a line, and how many each sample has."""

    cdef Fate[256] fates
    cdef int64_t length

    def __init__(self, plain, known, int64_t unknown, standardize, length):
        """`standardize` must go byte by byte. A sample's words beyond `length` are left out."""
        Numberer.__init__(self, plain, known)
        self.entries[0].number, self.length = unknown, 2**62 if length is None else length
        for byte in range(256):
            result = standardize(bytes([byte]))
            self.fates[byte].letter = result[0] if result else 0
            self.fates[byte].is_letter, self.fates[byte].is_space = bool(result.strip()), result.isspace()

    def __call__(self, list samples):
        cdef bytes text
        cdef Py_ssize_t most = 1, longest = 0, row = 0, found = 0, first  # `split` needs one place to spare
        for sample in samples:
            for text in sample:
                most += min((len(text) + 1) // 2, self.length)
                longest = max(longest, len(text))
        cdef np.ndarray ids = numpy.empty(most, numpy.int64), counts = numpy.empty(len(samples), numpy.int64)
        cdef bytearray memory = bytearray(WINDOW + longest)
        cdef char *letters = <char *>memory + WINDOW
        for sample in samples:
            first = found
            for text in sample:
                found += self.read(text, letters, <int64_t *>ids.data + found, self.length - (found - first))
            (<int64_t *>counts.data)[row] = found - first
            row += 1
        return ids[:found], counts

    cdef Py_ssize_t read(self, bytes text, char *letters, int64_t *ids, int64_t most) noexcept:
        cdef Py_ssize_t first = 0, i, count, start = 0, total = self.split(text, len(text), letters, ids, most)
        cdef Token[GROUP] group
        while count := min(GROUP, total - first):
            for i in range(count):
                group[i].start, group[i].size = letters + start, ids[first + i] - start
                start = ids[first + i]
            self.look_up(group, count, ids + first)
            first += count
        return total

    cdef Py_ssize_t split(self, const char *text, Py_ssize_t size, char *letters, int64_t *ends, int64_t most) noexcept:
        """Writes the words one after another, and where each ends. No branch depends on a byte."""
        cdef Py_ssize_t i = 0, found = 0, end = 0, is_in_word = 0, is_letter, ends_word
        cdef Fate *fate
        while i < size and found < most:
            fate = &self.fates[<uint8_t>text[i]]
            is_letter, ends_word = fate.is_letter, is_in_word & fate.is_space
            letters[end] = <char>fate.letter
            end += is_letter
            ends[found] = end
            found += ends_word
            is_in_word = is_in_word ^ ends_word | is_letter
            i += 1
        return found + is_in_word
