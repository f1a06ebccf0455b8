module cgpin/ffi-tests

go 1.24

require cgpin v0.0.0

require github.com/varlink/go v0.4.1-0.20261015173642-c935be0c53f7

replace cgpin => ../../go
