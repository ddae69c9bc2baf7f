"""`shmd.spawn`: a function run in several new processes."""
