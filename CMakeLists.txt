cmake_minimum_required(VERSION 3.20)
project(fastweight LANGUAGES NONE)

include(CheckLanguage)
# Windows would take MSVC, which lacks the vector types that the kernels are written in.
if(WIN32 AND NOT DEFINED ENV{CXX})
  foreach(candidate clang++ g++)
    if(NOT CMAKE_CXX_COMPILER)
      unset(CMAKE_CXX_COMPILER)
      unset(CMAKE_CXX_COMPILER CACHE)
      set(ENV{CXX} ${candidate})
      check_language(CXX)
    endif()
  endforeach()
endif()
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
# The package then installs with no kernels, and says so when it is used.
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The kernels need GCC or Clang: fastweight will use its slower PyTorch operations.")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)

# Most sources take longer to read these than to compile.
set(precompiled <algorithm> <array> <atomic> <cmath> <map> <memory> <mutex> <vector>)
# The compiler is asked, since it need not build for the machine that it runs on.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" is_x86)
if(is_x86)
  list(APPEND precompiled <immintrin.h>)
endif()
add_compile_options(-Wall -Wextra -Wno-psabi -fno-math-errno -ffp-contract=fast)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")  # The kernels use & and | so as not to branch.
  add_compile_options(-Wno-unknown-warning-option -Wno-bitwise-instead-of-logical)
endif()
if(MINGW)
  add_link_options(-static)  # Python does not look for a library's dependencies on the PATH.
  # GCC cannot align wide vectors on the stack there (its bug 54412), so they need this flag.
  if(is_x86 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    include(CheckCXXCompilerFlag)
    check_cxx_compiler_flag(-Wa,-muse-unaligned-vector-move has_unaligned_moves)
    if(NOT has_unaligned_moves)
      message(WARNING "The kernels need binutils 2.38: fastweight will use its slower operations.")
      return()
    endif()
    add_compile_options(-Wa,-muse-unaligned-vector-move)
  endif()
endif()

# One library per instruction set, so that the linker can never mix their inline functions.
function(add_kernels name)
  add_library(${name} MODULE ${sources})
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_include_directories(${name} PRIVATE csrc)
  target_precompile_headers(${name} PRIVATE ${precompiled})
  target_compile_options(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "kernels-" SUFFIX ".so"
                                           CXX_VISIBILITY_PRESET hidden)
  install(TARGETS ${name} LIBRARY DESTINATION fastweight)
endfunction()

add_kernels(generic)
if(is_x86)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
