#include <sys/wait.h>
#include <unistd.h>

#include "core/check/cuda_client.hpp"
#include "core/check/selftest.hpp"
#include "tests/gpu/stress.hpp"

namespace kernlet::check {

void fault_trial() {
  const Session session(create_context({.device = "cuda"}));
  const kl::Context second = create_context({.device = "cuda"});
  run_one_product(second.get());

  const pid_t child = fork();
  if (child == 0) {
    const kl_status status = kl_synchronize(second.get(), nullptr);
    say("a forked child: {}", kl_last_error());
    _exit(status == KL_NO_BACKEND ? 0 : 1);
  }
  int ending = 1;
  expect(waitpid(child, &ending, 0) == child && ending == 0, "the child was not refused");

  // A graph that is replayed after its output was freed writes to memory that is gone.
  const CudaClient cuda(session.device_id());
  const kl_call call = session.call();
  DeviceArray y(session, KL_F32, {1 << 24});
  const DeviceQuantized q(session, y.tensor, {});
  const auto decode = [&] { kl::check(kl_dequantize(session.context(), &q.view, &y.tensor, nullptr, &call)); };
  decode();
  const auto replay = cuda.capture(session.stream(), decode);
  session.synchronize();
  y.memory.reset();
  replay();

  for (kl_context* context : {session.context(), second.get(), session.context()}) {
    const kl_status status = kl_synchronize(context, session.stream());
    expect(status == KL_DEVICE_LOST, "the status is {}; expected KL_DEVICE_LOST", status);
  }
  say("after the fault: {}", kl_last_error());
  run_one_product(cpu_context().get());
}

}  // namespace kernlet::check
