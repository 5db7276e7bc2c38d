#include <cstdio>
#include <cstdlib>
#include <exception>
#include <map>

#include "driver.hpp"
#include "sections.hpp"
#include "timer.hpp"

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(const Paths&)> sections{
      {"held", section::held},       {"replay", section::replay},     {"paced", section::paced},
      {"cap", section::cap},         {"blocking", section::blocking}, {"scaling", section::scaling},
      {"threads", section::threads}, {"tiny", section::tiny},
  };
  if (argc < 2 || !sections.contains(argv[1])) {
    std::fprintf(stderr, "usage: %s SECTION [PACKED_TRACE...]\n", argv[0]);
    return 2;
  }
  try {
    ns_per_tick();  // Calibrates now, rather than in the middle of a measurement.
    driver::enter_context();
    sections.at(argv[1])(Paths(argv + 2, argv + argc));
  } catch (const std::exception& error) {
    // The first line gives the cause. PyTorch follows it with a long backtrace.
    const std::string message = error.what();
    std::fprintf(stderr, "%s\n", message.substr(0, message.find('\n')).c_str());
    std::_Exit(1);
  }
  // Taking a million blocks apart in exit handlers is slow, and measures nothing.
  std::_Exit(0);
}
