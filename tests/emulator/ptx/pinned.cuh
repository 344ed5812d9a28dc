// CPU twin of kernels/ptx/pinned.cuh.
#pragma once
#include "common/basics.cuh"

namespace ptx {

template <class Element>
Element* pinned(Element* pointer) {
  return pointer;
}

template <class Element>
Element* pinned_in_shared(Element* pointer) {
  return pointer;
}

}  // namespace ptx
