/* The module `datamodules.native`. It checks every array, so that no loop can leave one. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "native.h"

static int has_rows(const Py_buffer *array) {
    return array->ndim == 3 && array->len && !strcmp(array->format, "B") && array->strides[2] == 1 &&
           (array->shape[1] == 1 || array->strides[1] == array->shape[2]);
}

static int borrow(PyObject *source, Py_buffer *in, PyObject *target, Py_buffer *out) {
    if (PyObject_GetBuffer(source, in, PyBUF_RECORDS_RO)) return 0;
    return !PyObject_GetBuffer(target, out, PyBUF_RECORDS) || (PyBuffer_Release(in), 0);
}

static PyObject *give_back(Py_buffer *in, Py_buffer *out) {
    PyBuffer_Release(in), PyBuffer_Release(out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static Rows rows_of(const Py_buffer *array) { return (Rows){array->buf, array->strides[0]}; }

static int fits(Axis *axis, ssize stored, ssize count) {
    axis->stored = stored, axis->count = count;
    return axis->size > 0 && axis->first >= 0 && axis->first <= axis->size - count && axis->size < 1 << 28 &&
           stored > 0 && stored < 1 << 28 && axis->scale > 0 && axis->scale <= stored + 1;
}

/* A resize is (size, scale, first pixel kept) for each axis, then whether it is bicubic, and whether it is flipped. */
#define RESIZE_FORMAT "(ndn)(ndn)pp"
#define RESIZE_FIELDS(resize)                                                                                          \
    &(resize).y.size, &(resize).y.scale, &(resize).y.first, &(resize).x.size, &(resize).x.scale, &(resize).x.first,    \
        &(resize).cubic, &(resize).flip

static int resize_fits(Resize *resize, ssize height, ssize width, const Py_buffer *out) {
    return fits(&resize->y, height, out->shape[0]) && fits(&resize->x, width, out->shape[1]);
}

static PyObject *resize(PyObject *module, PyObject *args) {
    PyObject *source, *target;
    Py_buffer in, out;
    Resize resize = {0};
    if (!PyArg_ParseTuple(args, "OO" RESIZE_FORMAT, &source, &target, RESIZE_FIELDS(resize)) ||
        !borrow(source, &in, target, &out))
        return NULL;
    if (has_rows(&in) && has_rows(&out) && (in.shape[2] == 3 || in.shape[2] == 4) && out.shape[2] == 3 &&
        resize_fits(&resize, in.shape[0], in.shape[1], &out)) {
        PyThreadState *thread = PyEval_SaveThread();
        int done = resize_frame(&resize, rows_of(&in), in.shape[2], rows_of(&out));
        PyEval_RestoreThread(thread);
        if (!done) PyErr_NoMemory();
    } else {
        PyErr_SetString(PyExc_ValueError, "resize needs rows of uint8 pixels, and a window inside the resized frame");
    }
    return give_back(&in, &out);
}

/* A job is a JPEG as bytes, which no other thread can change, a box, the output, and a resize or (). */
static int read_crop(PyObject *job, Crop *crop, Py_buffer *out) {
    PyObject *data, *target, *how;
    Box *box = &crop->box;
    if (!PyArg_ParseTuple(job, "S(nnnn)OO!", &data, &box->top, &box->left, &box->height, &box->width, &target,
                          &PyTuple_Type, &how) ||
        (PyTuple_Size(how) && !PyArg_ParseTuple(how, RESIZE_FORMAT, RESIZE_FIELDS(crop->resize))) ||
        PyObject_GetBuffer(target, out, PyBUF_RECORDS))
        return 0;
    crop->data = (uint8_t *)PyBytes_AsString(data), crop->size = PyBytes_Size(data);
    if (has_rows(out) && out->shape[2] == 3 &&
        (PyTuple_Size(how) ? resize_fits(&crop->resize, box->height, box->width, out)
                           : out->shape[0] == box->height && out->shape[1] == box->width))
        return crop->out = rows_of(out), 1;
    return PyErr_SetString(PyExc_ValueError, "decode needs rows of uint8 RGB, which the box or its resize fills"), 0;
}

/* It takes jobs as its arguments, and says of each whether it was done. */
static PyObject *decode(PyObject *module, PyObject *jobs) {
    ssize count = PyTuple_Size(jobs), read = 0;
    Crop *crops = calloc(count + 1, sizeof(Crop));
    Py_buffer *outs = calloc(count + 1, sizeof(Py_buffer));
    PyObject *done = crops && outs ? PyList_New(count) : PyErr_NoMemory();
    while (done && read < count && read_crop(PyTuple_GetItem(jobs, read), crops + read, outs + read)) read++;
    if (read == count) {
        PyThreadState *thread = PyEval_SaveThread();
        decode_crops(crops, count);
        PyEval_RestoreThread(thread);
    }
    for (ssize at = 0; done && at < count; at++)
        PyList_SetItem(done, at, PyBool_FromLong(crops[at].done)), PyBuffer_Release(outs + at);
    free(crops), free(outs);
    if (read < count) Py_CLEAR(done);
    return done;
}

/* Both arrays are [frames, pixels, 3], however the output's axes lie in memory. */
static PyObject *normalize(PyObject *module, PyObject *args) {
    PyObject *source, *target;
    Py_buffer in, out;
    float scale[3], shift[3];
    if (!PyArg_ParseTuple(args, "OO(fff)(fff)", &source, &target, scale, scale + 1, scale + 2, shift, shift + 1,
                          shift + 2) || !borrow(source, &in, target, &out))
        return NULL;
    int alike = has_rows(&in) && in.shape[2] == 3 && out.ndim == 3 && !strcmp(out.format, "f") &&
                !memcmp(in.shape, out.shape, 3 * sizeof(ssize));
    int planar = alike && (out.strides[1] == 4 || in.shape[1] == 1);
    if (planar || (alike && out.strides[1] == 12 && out.strides[2] == 4)) {
        PyThreadState *thread = PyEval_SaveThread();
        for (ssize frame = 0; frame < in.shape[0]; frame++) {
            const uint8_t *from = (uint8_t *)in.buf + frame * in.strides[0];
            float *to = (float *)((char *)out.buf + frame * out.strides[0]);
            if (planar) to_planes(from, in.shape[1], scale, shift, to, out.strides[2] / 4);
            else to_floats(from, in.shape[1], scale, shift, to);
        }
        PyEval_RestoreThread(thread);
    } else {
        PyErr_SetString(PyExc_ValueError, "normalize needs uint8 and float32 pixels of one shape");
    }
    return give_back(&in, &out);
}

static PyObject *lookup(PyObject *module, PyObject *args) {
    Py_buffer in, out, table;
    if (!PyArg_ParseTuple(args, "y*w*y*", &in, &out, &table)) return NULL;
    if (in.len == out.len && table.len == 256) look_up(in.buf, in.len, table.buf, out.buf);
    else if (in.len == out.len && table.len == 3 * 256) look_up_rgb(in.buf, in.len / 3, table.buf, out.buf);
    else PyErr_SetString(PyExc_ValueError, "lookup needs two arrays of one size, and 256 bytes or 256 pixels");
    PyBuffer_Release(&table);
    return give_back(&in, &out);
}

/* It takes a frame, its output and their width. */
static PyObject *smooth(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    ssize width;
    if (!PyArg_ParseTuple(args, "y*w*n", &in, &out, &width)) return NULL;
    if (in.len == out.len && width > 0 && width <= in.len) smooth_inside(in.buf, in.len / 3 / width, width, out.buf);
    else PyErr_SetString(PyExc_ValueError, "smooth needs two frames of one size, and their width");
    return give_back(&in, &out);
}

static PyObject *hue(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    uint8_t steps;
    if (!PyArg_ParseTuple(args, "y*w*b", &in, &out, &steps)) return NULL;
    if (in.len == out.len) turn_hue(in.buf, in.len / 3, steps, out.buf);
    else PyErr_SetString(PyExc_ValueError, "hue needs two arrays of one size");
    return give_back(&in, &out);
}

static PyObject *blend(PyObject *module, PyObject *args) {
    Py_buffer a, b;
    float into_a, into_b;
    if (!PyArg_ParseTuple(args, "w*w*ff", &a, &b, &into_a, &into_b)) return NULL;
    if (a.len == b.len && a.itemsize == 4) blend_pair(a.buf, b.buf, a.len / 4, into_a, into_b);
    else PyErr_SetString(PyExc_ValueError, "blend needs two float32 arrays of one size");
    return give_back(&a, &b);
}

/* It takes a frame, its output, and for each row an int32 shift and four float32 weights. */
static PyObject *slide(PyObject *module, PyObject *args) {
    Py_buffer in, out, wholes, weights;
    if (!PyArg_ParseTuple(args, "y*w*y*y*", &in, &out, &wholes, &weights)) return NULL;
    ssize height = wholes.len / 4, width = height ? in.len / height / 3 : 0;
    float *padded = malloc(3 * (width + 3) * sizeof(float));
    if (!padded) PyErr_NoMemory();
    else if (!width || in.len != out.len || weights.len != 16 * height)
        PyErr_SetString(PyExc_ValueError, "slide needs two frames of one size, and a shift and weights for each row");
    else
        for (ssize row = 0; row < height; row++)
            slide_row((uint8_t *)in.buf + 3 * width * row, width, ((int32_t *)wholes.buf)[row],
                      (float *)weights.buf + 4 * row, padded, (uint8_t *)out.buf + 3 * width * row);
    free(padded), PyBuffer_Release(&wholes), PyBuffer_Release(&weights);
    return give_back(&in, &out);
}

#define FUNCTION(name) {#name, name, METH_VARARGS}
static PyMethodDef functions[] = {FUNCTION(resize), FUNCTION(decode), FUNCTION(normalize), FUNCTION(lookup),
                                  FUNCTION(smooth), FUNCTION(blend),  FUNCTION(slide),     FUNCTION(hue),
                                  {NULL}};

static int name_vectors(PyObject *module) { return PyModule_AddStringMacro(module, VECTORS); }

static PyModuleDef_Slot slots[] = {{Py_mod_exec, name_vectors}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "native", .m_methods = functions, .m_slots = slots};

PyMODINIT_FUNC PyInit_native(void) {
    if (HAS_VECTORS) return PyModuleDef_Init(&definition);
    return PyErr_Format(PyExc_ImportError, "this processor has no AVX2");
}
