"""The ResNet and the data sets that `autoaccum demo` trains on."""
