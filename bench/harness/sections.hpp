// The measurements. Each runs in a new process, with a context current and no allocator made yet.
#pragma once

#include <string>
#include <vector>

using Paths = std::vector<std::string>;

namespace section {

void held(const Paths& traces);
void replay(const Paths& traces);
void paced(const Paths& traces);
void cap(const Paths& traces);
void blocking(const Paths&);
void scaling(const Paths&);
void threads(const Paths&);
void tiny(const Paths&);

}  // namespace section
