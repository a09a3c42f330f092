"""Find the native function that leaves a reference count too low.

`calls` stops each function of an extension as it begins and returns. `balance` compares what the
call did to each nearby object's count with what it did to the pointers to that object. `audit`
keeps the results until an object proves to have too few references.
"""
