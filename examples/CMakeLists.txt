if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/finetune)
  add_subdirectory(finetune)
endif()
