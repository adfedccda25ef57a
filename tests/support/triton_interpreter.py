"""Make Triton 3.6's interpreter work with NumPy 2.4, where it fails on a loop with a computed bound."""

import importlib.util


def mend_interpreter():
    if not importlib.util.find_spec("triton"):
        return
    import triton

    if not triton.knobs.runtime.interpret or not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = mended
