// Results leave as one JSON object a line, at once, so that a time-out loses only the rest.
#pragma once

#include <cstdio>
#include <initializer_list>

struct Field {
  template <class Number>
  Field(const char* key, Number number) : key(key), value(static_cast<double>(number)) {}

  const char* key;
  double value;
};

inline void emit(std::initializer_list<Field> fields) {
  const char* separator = "{";
  for (const Field& field : fields) {
    std::printf("%s\"%s\": %.15g", separator, field.key, field.value);
    separator = ", ";
  }
  std::puts("}");
  std::fflush(stdout);
}
