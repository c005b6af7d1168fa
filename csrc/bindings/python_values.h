// Options and sizes as Python holds them.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace yolo {

// Reads the fields of a dataclass or NamedTuple by name. Names must be string literals.
class Record {
 public:
  explicit Record(pybind11::handle object) : object_(object) {}

  template <class T>
  void read(const char* name, T& value) const {
    value = field(name).cast<T>();
  }

  // For a field that is one of several strings.
  template <class T>
  void read(const char* name, T& value, std::initializer_list<std::pair<std::string_view, T>> choices) const {
    const pybind11::object text = field(name);
    const auto given = text.cast<std::string_view>();
    for (const auto& [spelling, choice] : choices) {
      if (spelling == given) return void(value = choice);
    }
    throw pybind11::value_error(std::string(name) + " cannot be '" + std::string(given) + "'");
  }

 private:
  // Making a Python string costs more than the look-up, so each is made once and never freed. The GIL guards the map.
  pybind11::object field(const char* name) const {
    static std::unordered_map<const char*, pybind11::handle> interned;
    pybind11::handle& key = interned[name];
    if (!key) key = PyUnicode_InternFromString(name);
    return object_.attr(key);
  }

  pybind11::handle object_;
};

// A Python int, or the symbolic size that stands for one while torch.compile traces.
struct SymbolicSize {
  pybind11::object value;

  SymbolicSize operator+(const SymbolicSize& other) const { return {value + other.value}; }
  SymbolicSize operator*(const SymbolicSize& other) const { return {value * other.value}; }
  SymbolicSize operator+(int other) const { return {value + pybind11::int_(other)}; }
  SymbolicSize operator*(int other) const { return {value * pybind11::int_(other)}; }
};

}  // namespace yolo
