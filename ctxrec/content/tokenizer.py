"""Converts items to hashed, weighted terms, in any script and with no dictionary."""

import html
import math
import re
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

from ctxrec.data.catalogue import Item, list_ancestors, normalize_path
from ctxrec.kernels.arrays import Array, CSRMatrix, Float32Array, Int32Array, Int64Array
from ctxrec.kernels.jit import i64, inline_kernel, kernel, u64

MAX_WEIGHT = 255
"""The stored weight of a title word."""
# The fields of an item, in order. The first two are split into words; the others are labels.
_TITLE, _DESCRIPTION, _CATEGORIES, _ATTRIBUTES, _FIELD_COUNT = range(5)
_MAX_TERMS = np.array([128, 96, 32, 32])
# A field with more terms than this is scaled down, so that it cannot outweigh the title.
_FULL_WEIGHT_TERMS = np.array([128, 12, 6, 4])
_FIELD_WEIGHTS = np.array([1, 0.8, 1, 0.8])
_MAX_ITEM_TERMS = int(_MAX_TERMS.sum())
_BIGRAM_WEIGHT, _PREFIX_WEIGHT, _SUFFIX_WEIGHT, _AFFIX_LENGTH = 0.6, 0.5, 0.35, 4
_MAX_DESCRIPTION_CHARACTERS = 2_000

# Character classes. A script without spaces is split into n-grams, and its class is n.
_SEPARATOR, _LETTER, _BIGRAM_LETTER, _TRIGRAM_LETTER, _IGNORED = range(5)
_BIGRAM_SCRIPTS = "CJK", "HIRAGANA", "KATAKANA", "HANGUL", "IDEOGRAPHIC", "YI"
_TRIGRAM_SCRIPTS = "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"
# Optional marks: accents, Hebrew points, Arabic vowels and tatweel, joiners and apostrophes.
_IGNORED_CHARACTER = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u065f\u0670"
    "\u00ad\u200c\u200d\ufe0f'\u2019]"
)
_HTML_TAG = re.compile(r"<[^<>]*>")
_LABEL_END, _FIELD_END = "\x01", "\0"
_LABEL_END_CODE = ord(_LABEL_END)


def format_document(item: Item) -> str:
    """Returns the item's fields in the form that `tokenize_documents` takes."""
    description, labels = item.description or "", []
    if description:
        description = html.unescape(_HTML_TAG.sub(" ", description))
    for name, values in sorted(item.attributes.items()):
        for value in values[: _MAX_TERMS[_ATTRIBUTES]] if isinstance(values, list) else [values]:
            if not isinstance(value, str):
                labels.append(f"{name}={_get_bucket(value)}")
            elif value.count(" ") > 2:
                description = f"{description} {value}"
            else:
                labels.append(f"{name}={value}")
    categories = [*map(normalize_path, item.categories), *list_ancestors(item.categories)]
    fields = (
        item.title or "",
        description[:_MAX_DESCRIPTION_CHARACTERS],
        _LABEL_END.join(categories),
        _LABEL_END.join(labels),
    )
    return unicodedata.normalize("NFKC", _FIELD_END.join(fields)).casefold()


def _get_bucket(number: float) -> object:
    """Numbers within about a factor of 2 share a bucket."""
    return number if isinstance(number, bool) else (number > 0, math.frexp(number)[1])


def tokenize_documents(documents: Sequence[str]) -> CSRMatrix:
    """Returns a row per document, with term hashes as indices and uint8 weights."""
    text = _FIELD_END.join([*documents, ""])
    codes = np.frombuffer(text.encode("utf-32-le", "replace"), np.int32).copy()
    counts = np.bincount(codes)
    present, table = np.flatnonzero(counts), np.zeros((len(counts), 2), np.int32)
    table[present] = [_classify_character(chr(code)) for code in present.tolist()]
    capacity = min(2 * len(codes), _MAX_ITEM_TERMS * len(documents))
    indptr, hashes, weights = _tokenize(codes, table, len(documents), capacity)
    quantized = np.ceil(weights[: indptr[-1]] * MAX_WEIGHT).astype(np.uint8)
    return CSRMatrix(indptr, hashes[: indptr[-1]], quantized)


@cache
def _classify_character(character: str) -> tuple[int, int]:
    """Returns the character's code without its optional marks, and its class."""
    folded = _IGNORED_CHARACTER.sub("", unicodedata.normalize("NFD", character))
    if not folded:
        return 0, _IGNORED
    if unicodedata.category(character)[0] not in "LMN":
        return ord(character), _SEPARATOR
    name = unicodedata.name(character, "")
    if name.startswith(_BIGRAM_SCRIPTS + _TRIGRAM_SCRIPTS):
        is_bigram = name.startswith(_BIGRAM_SCRIPTS)
        return ord(character), _BIGRAM_LETTER if is_bigram else _TRIGRAM_LETTER
    return ord(folded if len(folded) == 1 else character), _LETTER


@inline_kernel
def _mix(state: int, value: int) -> int:
    mixed = (u64(state) ^ u64(value)) * u64(0x9E3779B97F4A7C15)
    return i64(mixed ^ (mixed >> u64(32)))


@inline_kernel
def _hash_span(codes: Int32Array, start: int, stop: int, seed: int) -> int:
    state = i64(seed + 1)
    for index in range(start, stop):
        state = _mix(state, codes[index])
    return state


@kernel
def _tokenize(
    codes: Int32Array, table: Array, document_count: int, capacity: int
) -> tuple[Int64Array, Int32Array, Float32Array]:
    """Returns CSR rows of distinct terms. `table` has `_classify_character` of each code."""
    indptr = np.zeros(document_count + 1, np.int64)
    hashes, weights = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    letters, classes = np.empty(len(codes), np.int32), np.empty(len(codes), np.int8)
    terms, term_weights = np.empty(2 * len(codes), np.int64), np.empty(2 * len(codes))
    position, nnz = 0, 0
    for document in range(document_count):
        for field in range(_FIELD_COUNT):
            length = 0
            while codes[position]:
                if table[codes[position], 1] != _IGNORED:
                    letters[length] = table[codes[position], 0]
                    classes[length] = table[codes[position], 1]
                    length += 1
                position += 1
            position += 1
            if field <= _DESCRIPTION:
                is_title = field == _TITLE
                count = _split_text(letters, classes, length, is_title, terms, term_weights)
            else:
                count = _split_labels(letters, length, field, terms, term_weights)
            first = nnz
            for index in range(count):
                term, entry = terms[index] & 0x7FFFFFFF, indptr[document]
                while entry < nnz and hashes[entry] != term:
                    entry += 1
                if entry == nnz:
                    hashes[nnz], weights[nnz] = term, term_weights[index]
                    nnz += 1
                    if nnz - first == _MAX_TERMS[field]:
                        break
                elif entry >= first:
                    weights[entry] = max(weights[entry], term_weights[index])
            scale = np.sqrt(min(1, _FULL_WEIGHT_TERMS[field] / max(nnz - first, 1)))
            for entry in range(first, nnz):
                weights[entry] *= scale * _FIELD_WEIGHTS[field]
        indptr[document + 1] = nnz
    return indptr, hashes, weights


@inline_kernel
def _split_text(
    letters: Int32Array,
    classes: Array,
    length: int,
    is_title: bool,
    terms: Int64Array,
    weights: Array,
) -> int:
    """Writes words and n-grams; for a title, also word pairs and affixes. Returns their count.

    An affix has the hash of the equal word, so it matches inflections and parts of compounds.
    """
    count, stop, previous_word = 0, 0, 0
    while stop < length:
        start, character_class = stop, classes[stop]
        while stop < length and classes[stop] == character_class:
            stop += 1
        if character_class == _LETTER:
            word = _hash_span(letters, start, stop, 0)
            terms[count], weights[count] = word, 1
            count += 1
            if is_title and previous_word:
                terms[count], weights[count] = _mix(_mix(previous_word, 0), word), _BIGRAM_WEIGHT
                count += 1
            if is_title and stop - start > _AFFIX_LENGTH:
                terms[count] = _hash_span(letters, start, start + _AFFIX_LENGTH, 0)
                terms[count + 1] = _hash_span(letters, stop - _AFFIX_LENGTH, stop, 0)
                weights[count], weights[count + 1] = _PREFIX_WEIGHT, _SUFFIX_WEIGHT
                count += 2
            previous_word = word
        elif character_class != _SEPARATOR:
            for index in range(start, max(stop - character_class, start) + 1):
                end = min(index + character_class, stop)
                terms[count], weights[count] = _hash_span(letters, index, end, 0), 1
                count += 1
            # One ideograph can be a word.
            has_unigrams = is_title and character_class == _BIGRAM_LETTER
            for index in range(start, stop if has_unigrams else start):
                terms[count] = _hash_span(letters, index, index + 1, 0)
                weights[count] = _PREFIX_WEIGHT
                count += 1
    return count


@inline_kernel
def _split_labels(
    letters: Int32Array, length: int, field: int, terms: Int64Array, weights: Array
) -> int:
    count, start = 0, 0
    for stop in range(1, length + 1):
        if stop == length or letters[stop] == _LABEL_END_CODE:
            terms[count], weights[count] = _hash_span(letters, start, stop, field << 24), 1
            count, start = count + 1, stop + 1
    return count
