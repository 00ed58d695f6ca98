"""Compiling helpers only as far as LLVM's code, which each kernel links, optimises and emits once.

Left alone, Numba would do all that for every helper, with everything that the helper calls.
"""

import re
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# They serve closures, array expressions, literals and other things that our compiled code does without.
_UNUSED_PASSES = re.compile(
    "closure|nopython_rewrites|literal|with_lifting|semantic|branch_prune|overloads|make_f", re.I
)


class _Library(JITCodeLibrary):
    def _passes(self, level: int) -> Any:
        return llvm.create_pass_builder(self._codegen._tm, llvm.create_pipeline_tuning_options(level))

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout, passes = self._codegen._data_layout, self._passes(1)
        for function in module.functions:
            if not function.is_declaration:
                passes.getFunctionPassManager().run(function, passes)


class _HelperLibrary(_Library):
    codegen = SimpleNamespace(set_env=lambda *_: None)

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.blocks and "qba_gym" in function.name and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
                function.attributes.add("optsize")
        super().add_ir_module(module)

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _KernelLibrary(_Library):
    def finalize(self) -> None:
        self._own = {function.name for function in self.get_defined_functions()}
        needed: list[Any] = list(dict.fromkeys(self._linking_libraries))
        self._linking_libraries.clear()
        for library in needed:  # which grows
            if isinstance(library, _HelperLibrary):
                self._final_module.link_in(library._final_module, preserve=True)
                needed += [each for each in dict.fromkeys(library._linking_libraries) if each not in needed]
            else:
                self._linking_libraries.append(library)
        super().finalize()

    def _optimize_final_module(self) -> None:
        for function in self.get_defined_functions():
            if function.name not in self._own:  # so that it goes once it is inlined
                function.linkage = llvm.Linkage.internal
        passes = self._passes(2)
        passes.getModulePassManager().run(self._final_module, passes)


class _HelperCompiler(Compiler):
    library_class: type = _HelperLibrary

    def define_pipelines(self) -> Any:
        state, [pipeline] = self.state, super().define_pipelines()
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline.passes[:] = [each for each in pipeline.passes if not _UNUSED_PASSES.search(each[0].name())]
        return [pipeline]


class _KernelCompiler(_HelperCompiler):
    library_class = _KernelLibrary


# Compiled code never allocates, so it can do without reference counts, which cost more than a batch.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
HELPER_OPTIONS = {**_OPTIONS, "no_cpython_wrapper": True, "pipeline_class": _HelperCompiler}
KERNEL_OPTIONS = {**_OPTIONS, "pipeline_class": _KernelCompiler}
