// Reads the metadata of many tensors in one call, several times as fast as Python can.
// It decides nothing: see snapshot.py.

// Not torch's Python bindings, whose headers take five times as long to compile.
#include <ATen/core/TensorBase.h>
#include <Python.h>

#include <algorithm>
#include <vector>

namespace {

using Numbers = std::vector<int64_t>;

PyTypeObject* tensor_type;
size_t implementation_offset;  // of the TensorImpl* in an object of that type

constexpr Py_ssize_t BATCH = 64;

const at::TensorBase& gradient(const c10::TensorImpl& param) {
  return reinterpret_cast<const at::TensorBase&>(param.grad());  // at::Tensor is only declared
}

c10::TensorImpl* implementation(PyObject* tensor) {
  char* field = reinterpret_cast<char*>(tensor) + implementation_offset;
  return *reinterpret_cast<c10::TensorImpl**>(field);
}

void prefetch(const void* object, size_t bytes) {
  for (size_t offset = 0; offset < bytes + 64; offset += 64)
    __builtin_prefetch(static_cast<const char*>(object) + offset);
}

void prefetch_storage(const c10::TensorImpl& tensor) {
  prefetch(tensor.unsafe_storage().unsafeGetStorageImpl(), sizeof(c10::StorageImpl));
}

// After a backward pass none of this is in the cache. Following one link for a whole batch of
// tensors before the next link makes their misses overlap. Returns false for a non-tensor.
bool fetch(PyObject** objects, c10::TensorImpl** tensors, Py_ssize_t count) {
  for (Py_ssize_t i = 0; i < count; ++i) prefetch(objects[i], implementation_offset);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!PyObject_TypeCheck(objects[i], tensor_type)) return false;
    tensors[i] = implementation(objects[i]);
    prefetch(tensors[i], sizeof(c10::TensorImpl));
  }
  for (Py_ssize_t i = 0; i < count; ++i) {
    prefetch_storage(*tensors[i]);
    if (auto* autograd = tensors[i]->autograd_meta()) prefetch(autograd, 64);
  }
  return true;
}

void fetch_gradients(c10::TensorImpl** params, Py_ssize_t count) {
  c10::TensorImpl* grads[BATCH];
  for (Py_ssize_t i = 0; i < count; ++i) {
    grads[i] = gradient(*params[i]).unsafeGetTensorImpl();
    prefetch(grads[i], sizeof(c10::TensorImpl));
  }
  for (Py_ssize_t i = 0; i < count; ++i) prefetch_storage(*grads[i]);
}

// Calls `visit` on each tensor of `list`. Returns the numbers that it appends, as bytes, or None
// if an entry is not a tensor with the metadata that it asks for.
template <typename Visitor>
PyObject* collect(PyObject* list, bool with_gradients, Visitor visit) {
  if (!PyList_Check(list)) Py_RETURN_NONE;
  thread_local Numbers buffer;
  Numbers& numbers = buffer;
  numbers.clear();
  try {
    for (Py_ssize_t start = 0; start < PyList_GET_SIZE(list); start += BATCH) {
      Py_ssize_t count = std::min(BATCH, PyList_GET_SIZE(list) - start);
      PyObject** objects = PySequence_Fast_ITEMS(list) + start;
      c10::TensorImpl* tensors[BATCH];
      if (!fetch(objects, tensors, count)) Py_RETURN_NONE;
      if (with_gradients) fetch_gradients(tensors, count);
      for (Py_ssize_t i = 0; i < count; ++i) visit(objects[i], *tensors[i], numbers);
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

void add_layout(const c10::TensorImpl& tensor, Numbers& numbers) {
  numbers.push_back(tensor.key_set().raw_repr());  // sparse, on which kind of device, a subclass
  numbers.push_back(static_cast<int64_t>(tensor.dtype().toScalarType()));
  numbers.push_back(tensor.device().index());
  numbers.push_back(tensor.dim());
  for (int64_t size : tensor.sizes()) numbers.push_back(size);
  for (int64_t stride : tensor.strides()) numbers.push_back(stride);
}

constexpr uint64_t ODD = 0x9e3779b97f4a7c15;

uint64_t scrambled(uint64_t number) {
  number = (number ^ number >> 32) * ODD;
  return number ^ number >> 29;
}

uint64_t place(const c10::TensorImpl& tensor) {
  auto storage = reinterpret_cast<uint64_t>(tensor.unsafe_storage().unsafeGetStorageImpl());
  return storage * ODD + tensor.storage_offset();
}

uint64_t place_and_layout(const c10::TensorImpl& tensor) {
  uint64_t hash = place(tensor) * ODD + static_cast<uint64_t>(tensor.dtype().toScalarType());
  c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) hash = (hash * ODD + sizes[dim]) * ODD + strides[dim];
  return hash;
}

// `of` hashes a batch of tensors in passes, so that their cache misses overlap.
template <typename Hasher>
bool add_to_hash(uint64_t& hash, PyObject* list, Hasher of) {
  if (!PyList_Check(list)) return false;
  PyTypeObject* known = tensor_type;
  for (Py_ssize_t start = 0; start < PyList_GET_SIZE(list); start += BATCH) {
    Py_ssize_t count = std::min(BATCH, PyList_GET_SIZE(list) - start);
    PyObject** objects = PySequence_Fast_ITEMS(list) + start;
    c10::TensorImpl* tensors[BATCH];
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (Py_TYPE(objects[i]) != known && !PyObject_TypeCheck(objects[i], tensor_type)) return false;
      known = Py_TYPE(objects[i]);
      tensors[i] = implementation(objects[i]);
    }
    of(tensors, count, [&](Py_ssize_t i, uint64_t own) {
      hash = hash * ODD + scrambled(own + reinterpret_cast<uint64_t>(objects[i]));
    });
  }
  return true;
}

}  // namespace

extern "C" void configure(PyTypeObject* type, size_t offset) {
  tensor_type = type;
  implementation_offset = offset;
}

// Which parameters these are, where and how each lies, and how its gradient lies if it has one.
extern "C" PyObject* describe(PyObject* params) {
  return collect(params, true, [](PyObject* object, c10::TensorImpl& param, Numbers& numbers) {
    numbers.push_back(reinterpret_cast<int64_t>(object));
    numbers.push_back(address(param));
    add_layout(param, numbers);
    const at::TensorBase& grad = gradient(param);
    numbers.push_back(grad.defined());
    if (grad.defined()) add_layout(*grad.unsafeGetTensorImpl(), numbers);
  });
}

// One number for where the groups' parameters, their gradients and `state` lie in their storages,
// and for where the storages of `buffers` lie. 0 if an entry is not a tensor with such metadata.
extern "C" uint64_t fingerprint(PyObject* groups, PyObject* state, PyObject* buffers) try {
  uint64_t hash = 1;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(groups); ++i) {
    PyObject* params = PyDict_GetItemString(PyList_GET_ITEM(groups, i), "params");
    bool known = params && add_to_hash(hash, params, [](auto* tensors, auto count, auto add) {
      c10::TensorImpl* grads[BATCH];
      for (Py_ssize_t i = 0; i < count; ++i) add(i, place_and_layout(*tensors[i]));
      for (Py_ssize_t i = 0; i < count; ++i) {
        grads[i] = tensors[i]->requires_grad() ? gradient(*tensors[i]).unsafeGetTensorImpl() : tensors[i];
      }
      for (Py_ssize_t i = 0; i < count; ++i) {
        bool defined = grads[i] != c10::UndefinedTensorImpl::singleton();
        add(i, defined ? place_and_layout(*grads[i]) : 0);
      }
    });
    if (!known) return 0;
  }
  auto each = [](auto of) {
    return [=](auto* tensors, auto count, auto add) {
      for (Py_ssize_t i = 0; i < count; ++i) add(i, of(*tensors[i]));
    };
  };
  return add_to_hash(hash, state, each(place)) && add_to_hash(hash, buffers, each(address)) ? hash : 0;
} catch (const std::exception&) {
  return 0;
}

extern "C" PyObject* addresses(PyObject* tensors) {
  return collect(tensors, false, [](PyObject*, c10::TensorImpl& tensor, Numbers& numbers) {
    numbers.push_back(address(tensor));
  });
}

extern "C" PyObject* gradient_addresses(PyObject* params) {
  return collect(params, true, [](PyObject*, c10::TensorImpl& param, Numbers& numbers) {
    numbers.push_back(address(*gradient(param).unsafeGetTensorImpl()));
  });
}
