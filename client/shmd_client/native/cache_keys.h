/* A cache's keys and their hash, which are part of every layout. cache/layout.py says how a key is
 * encoded. */
#ifndef SHMD_CACHE_KEYS_H
#define SHMD_CACHE_KEYS_H

#include "module.h"

#include <string.h>

struct key {
    unsigned char *bytes;
    /* NULL, or what has the bytes. */
    PyObject *owner;
    unsigned char room[512];
};

static inline uint32_t size_of(const unsigned char *key)
{
    uint32_t size;
    memcpy(&size, key, sizeof size);
    return size;
}

/* Leaves all but the commonest keys to Python, where encoding one takes longer than a whole hit.
 * Returns false with an exception. Otherwise the caller releases `owner`. */
static inline bool encode(PyObject *encode_key, PyObject *given, struct key *key)
{
    uint32_t size = 0;
    if (PyUnicode_CheckExact(given)) {
        Py_ssize_t length;
        const char *text = PyUnicode_AsUTF8AndSize(given, &length);
        if (text && 9 + (size_t)length <= sizeof key->room) {
            key->room[4] = 's';
            memcpy(key->room + 5, &(uint32_t){(uint32_t)length}, 4);
            memcpy(key->room + 9, text, (size_t)length);
            size = 9 + (uint32_t)length;
        }
    } else if (PyLong_CheckExact(given)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(given, &overflow);
        key->room[4] = 'i';
        memcpy(key->room + 5, &number, 8);
        size = overflow ? 0 : 13;
    }
    key->bytes = memcpy(key->room, &size, 4);
    key->owner = NULL;
    if (size)
        return true;
    PyErr_Clear();
    key->owner = PyObject_CallFunctionObjArgs(encode_key, given, NULL);
    return key->owner && (key->bytes = (void *)PyBytes_AsString(key->owner));
}

/* The finalizer of SplitMix64. */
static inline uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

static inline uint64_t hash_of(const unsigned char *key)
{
    uint64_t hash = 0, part;
    size_t size = size_of(key), at = 0;
    for (; at + sizeof part <= size; at += sizeof part) {
        memcpy(&part, key + at, sizeof part);
        hash = mix(hash ^ part);
    }
    for (part = 0; size > at; size--)
        part = part << 8 | key[size - 1];
    return mix(hash ^ part);
}

static inline bool same_key(const unsigned char *stored, const unsigned char *key)
{
    return size_of(stored) == size_of(key) && !memcmp(stored, key, size_of(key));
}

#endif
