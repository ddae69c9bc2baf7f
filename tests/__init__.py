import hatch_build

# Before anything imports the client, which needs the native module.
hatch_build.build_in_place()
