"""What a copy was made from, so that a caller gets only a copy that its own code would have made.

code.py        what a function's bytecode names
values.py      digests of that code, and of the values that it can reach
calls.py       the code that runs during a build
indirect.py    those of its functions and classes that no variable leads to
earlier.py     the user's globals as they were before a build, for that code
attributes.py  what can be seen of an object without making it work
ranks.py       the values that only tell processes apart
files.py       the files that code opens, and whether they have changed
folders.py     the files that C and Rust code opens, which Python does not see
record.py      all of these for one copy: stored with it, and compared with a caller's
choosing.py    goes through a name's copies until one will do
samples.py     what a dataset has besides: a few of its samples, and each sample's own files
"""
