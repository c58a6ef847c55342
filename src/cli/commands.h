#pragma once

#include <exception>
#include <string>

#include "cluster/topology.h"

/// The subcommands that need no LibTorch. Each takes the whole command line, and returns the exit code.
namespace lockstep::cli {

int run(int argc, char** argv);
int info(int argc, char** argv);
int report(int argc, char** argv);

/// Prints an error, and returns the exit code for it.
int print_error(const std::exception& error);

// The values of --nproc-per-node and --numa-binding, which both commands take.
int parse_worker_count(const std::string& text);
cluster::Binding parse_binding(const std::string& text);

}  // namespace lockstep::cli
