// Control over how the compiler forms addresses.
#pragma once
#include "common/basics.cuh"

namespace ptx {

// A global pointer that the compiler keeps as it is. Otherwise it takes the sum apart, and adds it up for each access.
template <class Element>
DEVICE Element* pinned(Element* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

}  // namespace ptx
