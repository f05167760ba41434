"""The demo: a ResNet, its data sets and the run that `autoaccum demo` starts."""
