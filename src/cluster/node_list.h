#pragma once

#include <string>
#include <string_view>
#include <vector>

/// SLURM's compressed lists. A malformed one, or one of over a million entries, is an InputError.
namespace lockstep::cluster {

/// "x,y[08-10]" gives x, y08, y09 and y10.
std::vector<std::string> expand_node_list(std::string_view list);

/// "4(x2),1" gives 4, 4 and 1.
std::vector<int> expand_task_counts(std::string_view counts);

}  // namespace lockstep::cluster
