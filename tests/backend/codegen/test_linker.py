import pytest

from shohin.backend.codegen.linker import LinkError, link
from shohin.backend.codegen.llvm import compile_object
from tests.native import every_target


@every_target
def test_a_call_of_a_library_is_refused_by_name(target):
    text = """define void @entry(ptr %p) nounwind {
        %a = load float, ptr %p
        %b = frem float %a, 3.0
        store float %b, ptr %p
        ret void
    }"""
    with pytest.raises(LinkError, match="undefined symbol 'fmodf'"):
        link([compile_object(text, target)])
