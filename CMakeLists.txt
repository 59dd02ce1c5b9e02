cmake_minimum_required(VERSION 3.20)
project(fastweight LANGUAGES NONE)

# Without a suitable compiler the package installs with no kernels, and says so when it is used.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: fastweight will use its slower PyTorch operations.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The kernels need GCC or Clang: fastweight will use its slower PyTorch operations.")
  return()
endif()

# Only GCC's OpenMP runtime is torch's own, and only off macOS. A second one would fight torch's for
# the cores, or abort the process. Other builds reach torch's at run time: see common/parallel.h.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)

# Most sources take longer to read these than to compile.
set(precompiled <algorithm> <array> <atomic> <cmath> <memory> <vector>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(is_x86 TRUE)
  list(APPEND precompiled <immintrin.h>)
endif()

# One library per instruction set, so that the linker can never mix their inline functions.
function(add_kernels name)
  add_library(${name} MODULE ${sources})
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_include_directories(${name} PRIVATE csrc)
  target_precompile_headers(${name} PRIVATE ${precompiled})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -fno-math-errno
                                         -ffp-contract=fast ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "kernels-" SUFFIX ".so"
                                           CXX_VISIBILITY_PRESET hidden)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  else()
    target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION fastweight)
endfunction()

add_kernels(generic)
if(is_x86)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
