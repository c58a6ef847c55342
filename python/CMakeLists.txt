# FindPython looks for the headers only beside the interpreter, but they may be unpacked in any prefix.
cmake_path(SET interpreter_headers NORMALIZE ${Python_STDLIB}/../../include)
find_path(Python_INCLUDE_DIR Python.h HINTS ${interpreter_headers}
          PATH_SUFFIXES python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# The package is put together in the build folder: the extension module, beside links to the Python sources.
set(package ${PROJECT_BINARY_DIR}/python/lockstep)

Python_add_library(lockstep_python MODULE WITH_SOABI checkpoints.cpp data.cpp module.cpp model.cpp optim.cpp training.cpp)
set_target_properties(lockstep_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package})
target_include_directories(lockstep_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lockstep_python PRIVATE lockstep ${LOCKSTEP_TORCH_DIR}/lib/libtorch_python.so)
lockstep_use_torch(lockstep_python PRIVATE)

configure_file(_lockstep_build.py _lockstep_build.py @ONLY)
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS lockstep/*.py lockstep/*.pyi lockstep/py.typed)
foreach(source ${sources})
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
