// A reference to a callable. Unlike std::function it never allocates, so a running plan may use it.
#pragma once

namespace primserve {

template <class Signature>
class FunctionRef;

template <class Result, class... Parameters>
class FunctionRef<Result(Parameters...)> {
 public:
  template <class Callable>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* to, Parameters... arguments) -> Result {
          return (*static_cast<const Callable*>(to))(arguments...);
        }) {}

  Result operator()(Parameters... arguments) const { return call_(callable_, arguments...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Parameters...);
};

}  // namespace primserve
