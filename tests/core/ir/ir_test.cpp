#include <cmath>

#include "ir/emit/fences.h"
#include "ir/ops.h"
#include "ir/passes/padding.h"
#include "support/fixture.h"
#include "support/interpreter.h"

namespace torchtpu::ir {
namespace {

using testing::contains;
using testing::error_of;
using testing::evaluate;
using testing::Tensor;
using Doubles = std::vector<double>;
using Formula = std::function<Value(Value)>;

Type floats(Dims shape) { return {DType::Float, std::move(shape)}; }

FunctionPtr function_of(const Dims& shape, const Formula& formula) {
  return make_function({floats(shape)}, [&](const Values& x) { return Values{formula(x[0])}; });
}

// Such as "parameter negate".
std::string primitives_of(const FunctionPtr& function) {
  std::string names;
  for (const Node& node : function->nodes()) {
    const std::string_view name = name_of(node.prim);
    names += c10::str(names.empty() ? "" : " ", name.substr(name.find('.') + 1));
  }
  return names;
}

Doubles values_of(const FunctionPtr& function, const Doubles& x) {
  return evaluate(*function, {{floats({std::ssize(x)}), x}})[0].elements;
}

Value mean(Value x) {
  const auto plus = [](const Values& pair) { return Values{pair[0] + pair[1]}; };
  return reduce({x}, {constant(x.dtype(), 0)}, {0}, plus)[0] / size(x.numel(), x.dtype());
}

TEST(Builder, NumbersTakeTheTypeAndTheShapeOfTheValueBesideThem) {
  const FunctionPtr function = function_of({3}, [](Value x) { return select(x > 1, x * 2, -1); });
  EXPECT_TRUE(function->type(function->results()[0]) == floats({3}));
  EXPECT_EQ(values_of(function, {1, 2, 3}), (Doubles{-1, 4, 6}));
}

TEST(Builder, InlinesAFunctionAndHandsOverItsChecks) {
  const FunctionPtr inner = function_of({}, [](Value x) {
    check(x < 0, x, {Fault::Index, "negative", {}});
    return -x;
  });
  std::string handed;
  const FunctionPtr outer = function_of({}, [&](Value x) {
    const auto on_check = [&](Value, Value, const Check& check) { handed = check.message; };
    return Builder::current().call(*inner, {x}, {}, on_check)[0];
  });
  EXPECT_EQ(handed, "negative");
  EXPECT_EQ(primitives_of(outer), "parameter negate");
}

TEST(Builder, RefusesAValueOfAnOuterFunction) {
  Builder outer;
  const Value foreign = outer.parameter(floats({2}));
  EXPECT_TRUE(contains(error_of([&] { function_of({2}, [&](Value x) { return x + foreign; }); }), "outside"));
  EXPECT_EQ(&Builder::current(), &outer);
}

TEST(Verifier, SaysWhatItExpected) {
  const std::vector<std::pair<Formula, const char*>> refusals{
      {[](Value x) { return x + x.to(DType::Int); }, "add: expected operands of one type, got Float[2, 3] Int[2, 3]"},
      {[](Value x) { return x + transpose(x, {1, 0}); }, "expected shapes that broadcast"},
      {[](Value x) { return x & x; }, "and: expected another element type"},
      {[](Value x) { return select(x, x, x); }, "expected a boolean condition"},
      {[](Value x) { return reshape(x, {5}); }, "expected as many elements"},
      {[](Value x) { return transpose(x, {0, 0}); }, "expected distinct dimensions"},
      {[](Value x) { return slice(x, {0, 0}, {2, 4}); }, "expected bounds within the operand"},
      {[](Value x) { return broadcast(x, {2, 4}); }, "expected a shape that expands"},
      {[](Value x) { return concatenate({x, reshape(x, {3, 2})}, 0); }, "differ in one dimension only"},
      {[](Value x) { return dot(x, x, {{}, {}, {1}, {0}}, x.dtype(), Precision::Default); }, "equal contracted"},
  };
  for (const auto& refusal : refusals) {
    EXPECT_TRUE(contains(error_of([&] { function_of({2, 3}, refusal.first); }), refusal.second));
  }
}

TEST(Simplifier, DropsWhatChangesNothing) {
  const std::vector<Formula> identities{
      [](Value x) { return reshape(reshape(x, {6}), {2, 3}); },
      [](Value x) { return transpose(transpose(x, {1, 0}), {1, 0}); },
      [](Value x) { return slice(x, {0, 0}, {2, 3}); },
      [](Value x) { return pad(x, 0, {0, 0}, {0, 0}); },
      [](Value x) { return concatenate({x}, 0); },
  };
  for (const Formula& identity : identities) EXPECT_EQ(primitives_of(function_of({2, 3}, identity)), "parameter");
}

TEST(Simplifier, KeepsWhatMovesElementsWithinOneShape) {
  const auto shifted = [](Value x) { return pad(x, 0, {1}, {-1}); };
  const auto flipped = [](Value x) { return broadcast(x, {2, 2}, {1, 0}); };
  EXPECT_EQ(primitives_of(function_of({4}, shifted)), "parameter constant pad");
  EXPECT_EQ(primitives_of(function_of({2, 2}, flipped)), "parameter broadcast_in_dim");
}

TEST(Simplifier, MakesASliceAtAConstantStartStaticUnlessItWouldBeClamped) {
  const auto pair_at = [](int start) {
    return function_of({4}, [&](Value x) { return dynamic_slice(x, {constant(DType::Int, start)}, {2}); });
  };
  EXPECT_EQ(primitives_of(pair_at(2)), "parameter slice");
  EXPECT_EQ(values_of(pair_at(2), {5, 6, 7, 8}), (Doubles{7, 8}));
  EXPECT_EQ(primitives_of(pair_at(3)), "parameter constant dynamic_slice");
}

TEST(Simplifier, ComputesNothingWithoutElements) {
  EXPECT_EQ(primitives_of(function_of({0}, [](Value x) { return exp(x); })), "constant broadcast_in_dim");
}

TEST(DeadCode, IsDroppedWhileInputsKeepTheirPlaces) {
  const FunctionPtr function = make_function({floats({1}), floats({1})}, [](const Values& x) {
    exp(x[0]);
    return Values{-x[1]};
  });
  EXPECT_EQ(primitives_of(function), "parameter negate");
  EXPECT_EQ(evaluate(*function, {{floats({1}), {1}}, {floats({1}), {2}}})[0].elements, Doubles{-2});
}

TEST(DeadCode, SparesACheckAndWhatItReads) {
  const FunctionPtr function = function_of({}, [](Value x) {
    check(is_finite(x), constant(DType::Long, 0), {Fault::Runtime, "finite", {}});
    return x;
  });
  EXPECT_TRUE(contains(primitives_of(function), "is_finite"));
  ASSERT_EQ(function->checks().size(), 1);
  EXPECT_EQ(function->checks()[0].message, "finite");
}

FunctionPtr times(int64_t length, int factor) {
  return function_of({length}, [&](Value x) { return x * factor; });
}

TEST(Hashes, AreEqualForEqualFunctions) { EXPECT_EQ(times(4, 2)->hash(), times(4, 2)->hash()); }

TEST(Hashes, SizesAndConstantsChangeTheHashButNotTheStructure) {
  for (const FunctionPtr& other : {times(5, 2), times(4, 3)}) {
    EXPECT_EQ(other->structure(), times(4, 2)->structure());
    EXPECT_NE(other->hash(), times(4, 2)->hash());
  }
}

TEST(Hashes, PrimitivesOperandsAndASizeOfOneAreStructure) {
  const Hash structure = times(4, 2)->structure();
  EXPECT_NE(function_of({4}, [](Value x) { return x + 2; })->structure(), structure);
  EXPECT_NE(function_of({4}, [](Value x) { return 2 * x; })->structure(), structure);
  EXPECT_NE(times(1, 2)->structure(), structure);
}

TEST(Printer, WritesStableHloWithTheDonations) {
  const FunctionPtr function =
      make_function({floats({2}), floats({2})}, [](const Values& x) { return Values{x[0] - x[1]}; });
  EXPECT_EQ(Module(*function, {.donations = {-1, 0}, .for_tpu = true}).text(), R"(module @torchtpu {
  func.func @main(%arg0: tensor<2xf32>, %arg1: tensor<2xf32> {tf.aliasing_output = 0 : i32}) -> (tensor<2xf32>) {
    %2 = "stablehlo.subtract"(%arg0, %arg1) : (tensor<2xf32>, tensor<2xf32>) -> (tensor<2xf32>)
    "func.return"(%2) : (tensor<2xf32>) -> ()
  }
}
)");
}

TEST(Printer, OriginsShowOnlyInTheLocatedText) {
  const FunctionPtr function = function_of({2}, [](Value x) {
    Builder::current().set_origin(std::make_shared<std::string>("train.py:3"));
    return -x;
  });
  EXPECT_TRUE(contains(Module(*function).located_text(), R"(loc("train.py:3"))"));
  EXPECT_FALSE(contains(Module(*function).text(), "train.py"));
  EXPECT_EQ(function->hash(), function_of({2}, [](Value x) { return -x; })->hash());
}

TEST(Printer, FencesAProductThatOnlyACpuWouldFuseWithASum) {
  const FunctionPtr function = function_of({2}, [](Value x) { return x * x + x; });
  EXPECT_TRUE(contains(Module(*function).text(), "optimization_barrier"));
  EXPECT_FALSE(contains(Module(*function, {.for_tpu = true}).text(), "optimization_barrier"));
  EXPECT_EQ(values_of(fenced(*function, /*for_tpu=*/false), {2, 3}), (Doubles{6, 12}));
}

// Takes each size that equals `length` to vary, up to 8.
FunctionPtr padded(int64_t length, const Formula& formula) {
  const FunctionPtr exact = function_of({length}, formula);
  std::vector<Extent> extents;
  for (const int64_t size : list_sizes(*exact)) extents.push_back(size == length ? Extent{8, 0} : Extent{size});
  return pad_to_bounds(*exact, extents, 1);
}

TEST(Padding, NeverReachesAResultAndTheTrueSizeIsData) {
  const FunctionPtr function = padded(3, mean);
  ASSERT_TRUE(function);
  const auto mean_of = [&](Doubles x) {
    const Tensor sizes{{DType::Int, {1}}, {static_cast<double>(x.size())}};
    x.resize(8, NAN);
    return evaluate(*function, {{floats({8}), x}, sizes})[0].elements;
  };
  EXPECT_EQ(mean_of({1, 2, 6}), Doubles{3});
  EXPECT_EQ(mean_of({1, 2, 3, 4, 10}), Doubles{4});
  EXPECT_EQ(padded(5, mean)->hash(), function->hash());
}

TEST(Padding, IsRefusedForAPrimitiveWithoutARule) {
  EXPECT_FALSE(padded(3, [](Value x) { return custom_call("opaque", {x}, {x.type()})[0]; }));
}

}  // namespace
}  // namespace torchtpu::ir
