// Reads the metadata of many tensors at a few nanoseconds each, where Python takes a hundred.
// It decides nothing: see snapshot.py.

// Not torch's Python bindings, whose headers take five times as long to compile.
#include <ATen/core/TensorBase.h>
#include <Python.h>

#include <vector>

namespace {

using Numbers = std::vector<int64_t>;

PyTypeObject* tensor_type;
size_t implementation_offset;  // of the TensorImpl* in an object of that type

// Calls `visit` on each tensor of `list`. Returns the numbers that it appends, as bytes, or None
// if an entry is not a tensor with the metadata that it asks for.
template <typename Visitor>
PyObject* collect(PyObject* list, Visitor visit) {
  if (!PyList_Check(list)) Py_RETURN_NONE;
  thread_local Numbers buffer;
  Numbers& numbers = buffer;
  numbers.clear();
  try {
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(list); ++index) {
      PyObject* entry = PyList_GET_ITEM(list, index);
      if (!PyObject_TypeCheck(entry, tensor_type)) Py_RETURN_NONE;
      char* field = reinterpret_cast<char*>(entry) + implementation_offset;
      visit(entry, **reinterpret_cast<c10::TensorImpl**>(field), numbers);
    }
  } catch (const std::exception&) {
    Py_RETURN_NONE;
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(numbers.data()),
                                   numbers.size() * sizeof(int64_t));
}

int64_t address(c10::TensorImpl& tensor) {
  return reinterpret_cast<int64_t>(tensor.mutable_data());
}

const at::TensorBase& gradient(const c10::TensorImpl& param) {
  return reinterpret_cast<const at::TensorBase&>(param.grad());  // at::Tensor is only declared
}

void add_layout(const c10::TensorImpl& tensor, Numbers& numbers) {
  numbers.push_back(tensor.key_set().raw_repr());  // sparse, on which kind of device, a subclass
  numbers.push_back(static_cast<int64_t>(tensor.dtype().toScalarType()));
  numbers.push_back(tensor.device().index());
  numbers.push_back(tensor.dim());
  for (int64_t size : tensor.sizes()) numbers.push_back(size);
  for (int64_t stride : tensor.strides()) numbers.push_back(stride);
}

}  // namespace

extern "C" void configure(PyTypeObject* type, size_t offset) {
  tensor_type = type;
  implementation_offset = offset;
}

// Which parameters these are, where and how each lies, and how its gradient lies if it has one.
extern "C" PyObject* describe(PyObject* params) {
  return collect(params, [](PyObject* object, c10::TensorImpl& param, Numbers& numbers) {
    numbers.push_back(reinterpret_cast<int64_t>(object));
    numbers.push_back(address(param));
    add_layout(param, numbers);
    const at::TensorBase& grad = gradient(param);
    numbers.push_back(grad.defined());
    if (grad.defined()) add_layout(*grad.unsafeGetTensorImpl(), numbers);
  });
}

extern "C" PyObject* addresses(PyObject* tensors) {
  return collect(tensors, [](PyObject*, c10::TensorImpl& tensor, Numbers& numbers) {
    numbers.push_back(address(tensor));
  });
}

extern "C" PyObject* gradient_addresses(PyObject* params) {
  return collect(params, [](PyObject*, c10::TensorImpl& param, Numbers& numbers) {
    numbers.push_back(address(*gradient(param).unsafeGetTensorImpl()));
  });
}
