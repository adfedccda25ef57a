from tests.support.triton_interpreter import mend_interpreter

mend_interpreter()
