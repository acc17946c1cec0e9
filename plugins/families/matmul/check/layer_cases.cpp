// Several products of one input, gates, and experts by index.
#include <deque>

#include "plugins/families/matmul/check/layer.hpp"

namespace kernlet::check {
namespace {

void many_case(Suite& suite, const Session& session, int64_t tokens, int32_t dtype,
               const std::vector<Encoding>& encodings) {
  constexpr int64_t kColumns = 768;
  Random random(tokens);
  const Place place{.exact = true};
  const HostArray inputs = random.normals(dtype, {tokens, kColumns});
  const GuardedArray x(session, suite.place(place), inputs);
  std::deque<PlacedMatrix> matrices;
  std::deque<GuardedArray> outputs;
  std::vector<kl_quantized> w;
  std::vector<kl_tensor> biases;
  std::vector<kl_tensor> y;
  for (const Encoding& encoding : encodings) {
    const int64_t rows = w.empty() ? 200 : 34 + 2 * std::ssize(w);
    w.push_back(
        *matrices.emplace_back(suite, session, place, encoding, dtype, Shape{rows, kColumns}, w.size() != 1, random)
             .view());
    biases.push_back(matrices.back().bias());
    y.push_back(*outputs
                     .emplace_back(session, suite.place(place), y.size() == 2 ? KL_F32 : dtype, Shape{tokens, rows},
                                   std::ssize(y))
                     .tensor());
  }
  suite.run(formatted("{} products of {} tokens of {}, the first by {}", w.size(), tokens, dtype_name(dtype),
                      encodings[0].text()),
            [&] {
              const kl_call call = session.call("", KL_CALL_WEIGHTS_READY);
              session.synchronize();
              kl::check(queue<kl_matmul_many, kl_matmul_many_plan>(session, call, x.tensor(), w, biases, y,
                                                                   std::ssize(w), nullptr));
              for (size_t i = 0; i < w.size(); ++i)
                expect_rows(outputs[i].read(), dtype, 1,
                            [&](int64_t token) { return matrices[i].times(row_of(inputs, token)); });
            });
}

void gate_cases(Suite& suite, const Session& session) {
  const LayerCase cases[] = {
      {.tokens = 1, .columns = 512, .hidden = 300, .encoding = {"q4_k"}, .dtype = KL_F32, .place = {.exact = true}},
      {.tokens = 2,
       .hidden = 37,
       .encoding = {"iq2_xs"},
       .up_rows = UpRows::kAfterGate,
       .activation = KL_ACTIVATION_GELU,
       .has_biases = true},
      {.tokens = 5,
       .columns = 320,
       .hidden = 70,
       .encoding = {"mxfp4"},
       .dtype = KL_F32,
       .up_rows = UpRows::kInterleaved,
       .activation = KL_ACTIVATION_GPT_OSS,
       .has_biases = true},
      {.tokens = 3,
       .hidden = 41,
       .encoding = {"q5_k"},
       .up_encoding = {"q6_k"},
       .dtype = KL_F32,
       .activation = KL_ACTIVATION_GELU_TANH,
       .limit = 2},
      {.tokens = 40,
       .columns = 70,
       .hidden = 45,
       .encoding = {"nf4"},
       .dtype = KL_F16,
       .up_rows = UpRows::kInterleaved,
       .place = {.misaligned = true},
       .gap = 1},
      {.tokens = 4, .encoding = {"q8_0"}, .dtype = KL_F32, .rounds_input = true},
      {.tokens = 0},
  };
  for (LayerCase each : cases) {
    each.call = LayerCall::kGated;
    run_layer_case(suite, session, each);
  }
}

void routed_cases(Suite& suite, const Session& session) {
  const Encoding int4{.format = "int4_grouped", .block_size = 64, .zero_points = true};
  const LayerCase cases[] = {
      {.call = LayerCall::kIndexed,
       .tokens = 2,
       .hidden = 45,
       .encoding = {"q6_k"},
       .dtype = KL_F32,
       .has_biases = true,
       .place = {.exact = true}},
      {.call = LayerCall::kIndexedByChoice, .tokens = 3, .columns = 192, .encoding = {"nvfp4", 0, false, 64}},
      {.call = LayerCall::kIndexed,
       .tokens = 37,
       .columns = 67,
       .hidden = 33,
       .encoding = {"dense"},
       .dtype = KL_F16,
       .place = {.misaligned = true},
       .gap = 1},
      {.tokens = 2, .hidden = 320, .experts = 8, .slots = 4, .encoding = int4, .up_rows = UpRows::kAfterGate},
      {.tokens = 3,
       .columns = 192,
       .encoding = {"mxfp4"},
       .dtype = KL_F32,
       .up_rows = UpRows::kInterleaved,
       .activation = KL_ACTIVATION_GPT_OSS,
       .has_biases = true,
       .place = {.exact = true}},
      {.tokens = 41,
       .experts = 5,
       .slots = 2,
       .encoding = {"iq3_s"},
       .down_encoding = {"q5_0"},
       .dtype = KL_F32,
       .has_biases = true},
  };
  for (LayerCase each : cases) {
    for (const Routing routing : {Routing::kEven, Routing::kOneExpert, Routing::kSomeNone, Routing::kFaulty}) {
      each.routing = routing;
      run_layer_case(suite, session, each);
    }
  }
  const LayerCase others[] = {
      {.tokens = 2, .hidden = 256, .experts = 3, .encoding = {"fp8_e4m3", 128, false, 128}, .down_encoding = {"int8"}},
      {.tokens = 0},
      {.tokens = 1,
       .columns = 160,
       .hidden = 32,
       .experts = 40,
       .slots = 32,
       .dtype = KL_F16,
       .routing = Routing::kSomeNone},
      {.tokens = 1, .columns = 160, .hidden = 32, .experts = 40, .slots = 33, .dtype = KL_F32, .rounds_input = true},
      {.call = LayerCall::kIndexed,
       .tokens = 700,
       .columns = 32,
       .hidden = 32,
       .experts = 70,
       .routing = Routing::kSomeNone},
  };
  for (const LayerCase& each : others) run_layer_case(suite, session, each);
}

}  // namespace

void layer_cases(Suite& suite, const Session& session) {
  many_case(suite, session, 1, KL_F32, {{"q4_k"}, {"q4_k"}, {"q6_k"}});
  many_case(suite, session, 7, KL_BF16, {{"int4_grouped"}, {"q8_0"}, {"iq4_xs"}, {"nvfp4"}, {"tq1_0"}});
  many_case(suite, session, 2, KL_F16, {{"q4_0"}, {"nf4"}, {"dense"}, {"q4_0"}});
  many_case(suite, session, 20, KL_BF16, {{"q5_k"}, {"mxfp4"}});
  many_case(suite, session, 1, KL_BF16, {{"nf4", 64, true}, {"nf4", 64, true}, {"fp4", 64, true}});
  many_case(suite, session, 13, KL_F16, {{"fp4", 32}, {"nf4", 32}, {"nf4", 32}, {"nf4"}, {"nf4", 256}});
  many_case(suite, session, 3, KL_F16, {{"nf4"}, {"nf4"}});
  gate_cases(suite, session);
  routed_cases(suite, session);
}

}  // namespace kernlet::check
