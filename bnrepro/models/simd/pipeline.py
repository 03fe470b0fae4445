"""Spare the compiler some work on a kernel that users wait for.

Left alone, Numba optimises a subroutine twice and makes machine code of it, and then again in each of its callers.
"""

from contextvars import ContextVar
from typing import Any

import numba
from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_OPTIMISING_ONCE = ContextVar("optimising once", default=False)
# Numba's passes for closures, array expressions and pasted functions, of which such a kernel has none.
_IDLE_PASSES = {"inline_closure_likes", "nopython_rewrites", "inline_inlinables", "inline_overloads"}


def optimised_once(kernel: Any) -> Any:
    """Optimise a kernel's subroutines only as part of it, and do not search for loops to vectorise.

    It suits a kernel whose loops are in vectors already, or cannot be, like MNIST's. Inception's would run a tenth
    slower.
    """
    compile_as_usual = kernel.compile
    config = vars(numba.config)

    def compile_quickly(signature: Any) -> Any:
        users_choice = config["LOOP_VECTORIZE"]
        config["LOOP_VECTORIZE"] = 0
        token = _OPTIMISING_ONCE.set(True)
        try:
            return compile_as_usual(signature)
        finally:
            config["LOOP_VECTORIZE"] = users_choice
            _OPTIMISING_ONCE.reset(token)

    kernel.compile = compile_quickly
    return kernel


class _KernelLibrary(JITCodeLibrary):
    """A kernel's code, which LLVM optimises in a single round."""

    def _optimize_functions(self, module: Any) -> None:
        # Skip the passes over each function: those over the whole module, which follow, include them.
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        if numba.version_info.short < (0, 62):  # these run LLVM's passes in another way
            super()._optimize_final_module()
        else:  # skip Numba's first round, which is there to prune reference counting
            passes, builder = self._codegen._module_pass_manager()
            passes.run(self._final_module, builder)


class _SubroutineLibrary(_KernelLibrary):
    """A subroutine's code, which its callers get as written, and which gets no machine code of its own."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for shared, own in zip(self._shared_module.functions, self._final_module.functions, strict=True):
            if not own.is_declaration and own.linkage in (Linkage.external, Linkage.linkonce_odr):
                shared.linkage = Linkage.linkonce_odr
                own.linkage = Linkage.available_externally  # which marks it as defined elsewhere


class Pipeline(Compiler):
    """Numba's compiler, with the shortcuts above while an `optimised_once` kernel is being compiled."""

    def compile_extra(self, function: Any) -> Any:
        if _OPTIMISING_ONCE.get():
            is_subroutine = self.state.flags.no_cpython_wrapper
            library_class = _SubroutineLibrary if is_subroutine else _KernelLibrary
            self.state.library = library_class(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
        return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        [manager] = super().define_pipelines()
        if _OPTIMISING_ONCE.get():
            manager.passes = [(kind, purpose) for kind, purpose in manager.passes if kind.name() not in _IDLE_PASSES]
        return [manager]
