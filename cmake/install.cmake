# What `cmake --install` puts under its prefix. A wheel holds the same tree in the folder of the Python package.

include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME lockstep)
if(SKBUILD)
  set(root lockstep)
  # A wheel may move to another environment, and then uses the torch beside it.
  set(torch_beside ../torch)
  set_target_properties(lockstep_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/${torch_beside}/lib")
  install(TARGETS lockstep_python DESTINATION ${root})
  install(FILES ${PROJECT_BINARY_DIR}/python/_lockstep_build.py DESTINATION .)
else()
  set(root .)
  set(torch_beside "")
endif()

set(search "$ORIGIN/../lib")
if(torch_beside)
  list(APPEND search "$ORIGIN/../${torch_beside}/lib")
endif()
list(APPEND search ${LOCKSTEP_TORCH_DIR}/lib)
# CMake adds the other libraries' folders, except those in the checkout, where scripts/setup may put them.
file(GLOB set_up .deps/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
list(APPEND search ${set_up})

# The build folder has the same layout, so one search path serves both. To change it when installing, CMake would
# leave an empty entry in the built programs, which makes them load libraries from the current folder.
function(lockstep_install folder)
  set_target_properties(${ARGN} PROPERTIES INSTALL_RPATH "${search}" INSTALL_RPATH_USE_LINK_PATH ON
                                           BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${ARGN} DESTINATION ${root}/${folder})
endfunction()

lockstep_install(bin lockstep_command)
lockstep_install(libexec lockstep-torch)
lockstep_install(lib lockstep lockstep_compute lockstep_core lockstep_store)
if(TARGET lockstep_cuda)
  # torch's own CUDA libraries, and no others of the same names.
  file(GLOB folders RELATIVE ${LOCKSTEP_TORCH_DIR} ${LOCKSTEP_TORCH_DIR}/../nvidia/*/lib)
  foreach(folder ${folders})
    if(torch_beside)
      list(APPEND search "$ORIGIN/../${torch_beside}/${folder}")
    endif()
    list(APPEND search ${LOCKSTEP_TORCH_DIR}/${folder})
  endforeach()
  lockstep_install(lib lockstep_cuda)
endif()
install(DIRECTORY include/lockstep ${PROJECT_BINARY_DIR}/include/lockstep DESTINATION ${root}/include)

configure_file(cmake/lockstep-config.cmake.in package/lockstep-config.cmake @ONLY)
write_basic_package_version_file(package/lockstep-config-version.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${root}/lib/cmake/lockstep)
install(FILES cmake/import_torch.cmake DESTINATION ${root}/lib/cmake/lockstep)
