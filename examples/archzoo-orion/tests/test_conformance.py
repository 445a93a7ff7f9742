from archzoo_conformance import plugin_tests

test_conformance = plugin_tests("orion")
