// Times a collective of Lockstep's and of Open MPI's in turns, under mpirun:
//
//     mpi_collectives private|shared ROUNDS OPERATION BYTES...
//
// One program does both, so that they share their tensors and their cores. On a virtual machine the distance
// between two cores changes from run to run, and with it the times of both by a factor of three.

#include <mpi.h>

#include "cli/torch/collective_timing.h"
#include "lockstep/init.h"

namespace {

using lockstep::cli::Measurement;

std::function<void()> call_for(const Measurement& measurement) {
  const int rank = measurement.world.rank();
  void* in = measurement.input.data_ptr();
  void* out = measurement.output.data_ptr();
  const std::string_view name = measurement.operation;
  const int n = static_cast<int>(measurement.part);
  MPI_Comm world = MPI_COMM_WORLD;
  MPI_Datatype type = MPI_FLOAT;
  if (name == "barrier") return [=] { MPI_Barrier(world); };
  if (name == "broadcast") return [=] { MPI_Bcast(in, n, type, 0, world); };
  if (name == "reduce")
    return [=] { MPI_Reduce(rank == 0 ? MPI_IN_PLACE : in, in, n, type, MPI_SUM, 0, world); };
  if (name == "all-reduce") return [=] { MPI_Allreduce(MPI_IN_PLACE, in, n, type, MPI_SUM, world); };
  if (name == "gather") return [=] { MPI_Gather(in, n, type, out, n, type, 0, world); };
  if (name == "scatter") return [=] { MPI_Scatter(in, n, type, out, n, type, 0, world); };
  if (name == "all-gather") return [=] { MPI_Allgather(in, n, type, out, n, type, world); };
  if (name == "reduce-scatter") return [=] { MPI_Reduce_scatter_block(in, out, n, type, MPI_SUM, world); };
  if (name == "all-to-all") return [=] { MPI_Alltoall(in, n, type, out, n, type, world); };
  return [=] {
    if (rank == 0) MPI_Send(in, n, type, 1, 0, world);
    if (rank <= 1) MPI_Recv(in, n, type, 1 - rank, 0, world, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(in, n, type, 0, 0, world);
  };
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 5) {
    fmt::print(stderr, "usage: mpi_collectives private|shared ROUNDS OPERATION BYTES...\n");
    return 2;
  }
  MPI_Init(&argc, &argv);
  const lockstep::Group world = lockstep::init();
  for (int i = 4; i < argc; ++i) {
    const Measurement measurement(world, argv[3], std::stoll(argv[i]), argv[1] == std::string_view("shared"));
    for (int round = 0; round < std::stoi(argv[2]); ++round) {
      const double ours = measurement.micros(measurement.call(), [&] { world.barrier(); }, 0.02);
      const double theirs =
          measurement.micros(call_for(measurement), [] { MPI_Barrier(MPI_COMM_WORLD); }, 0.02);
      if (world.rank() == 0)
        fmt::print("{}\n{}\n", measurement.json("lockstep", ours), measurement.json("mpi", theirs));
    }
  }
  MPI_Finalize();
}
