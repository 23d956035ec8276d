cmake_minimum_required(VERSION 3.25)
project(bag_sum LANGUAGES CXX)

option(ON_A_GPU "Build the CUDA kernel in place of the loop" OFF)
find_package(wholestore REQUIRED)

if(ON_A_GPU)
  enable_language(CUDA)
  add_library(bag_sum MODULE bag_sum.cu)
else()
  add_library(bag_sum MODULE bag_sum.cpp)
endif()
target_link_libraries(bag_sum PRIVATE wholestore::headers)
