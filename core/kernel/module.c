/* The module shardwright._kernel. */
#include "kernel.h"

/* Each function takes a tuple of arguments, or just one argument. */
#define FUNCTIONS(TUPLE, ONE) \
    TUPLE(add_tokens) TUPLE(arrange_pairs) TUPLE(convert_cells) TUPLE(decode_columns) TUPLE(decode_row) \
    TUPLE(encode) TUPLE(fill_strings) TUPLE(find_frames) TUPLE(find_tokens) TUPLE(gather) \
    TUPLE(is_utf8) TUPLE(masked_crc) TUPLE(mix_keys) TUPLE(row_at) \
    TUPLE(scan_json) TUPLE(scan_records) TUPLE(split_spans) TUPLE(string_crcs) TUPLE(survey_keys) \
    TUPLE(tally_cells) TUPLE(transposed) TUPLE(visit_indices) TUPLE(weigh_backslashes) \
    ONE(decode_plan) ONE(plain_column) ONE(plain_size)

#define DECLARATION(name) EXPORTED(name, arguments);
#define TAKES_TUPLE(name) {#name, py_##name, METH_VARARGS, NULL},
#define TAKES_ONE(name) {#name, py_##name, METH_O, NULL},

FUNCTIONS(DECLARATION, DECLARATION)

static PyMethodDef methods[] = {FUNCTIONS(TAKES_TUPLE, TAKES_ONE) {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_kernel", "Shardwright's compiled loops.", -1, methods, NULL, NULL, NULL, NULL,
};

PyMODINIT_FUNC PyInit__kernel(void) {
    crc32c_init();
    return PyModule_Create(&definition);
}
