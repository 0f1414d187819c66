# Checks of the C loops that need more than Python. The top Makefile runs them, from the repository's root.
# Debian: apt-get install clang libclang-rt-dev libjpeg-dev qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
PYTHON ?= .venv/bin/python
OUT ?= build/native
SECONDS ?= 3600
LOOPS := $(filter-out %/module.c,$(wildcard datamodules/c/*.c))
SOURCES := $(wildcard datamodules/c/*) tests/native/cases.h
FLAGS := -Wall -ffp-contract=off

.PHONY: fuzz test-processors

fuzz: $(OUT)/fuzz $(OUT)/inputs
	$(OUT)/fuzz -max_total_time=$(SECONDS) -max_len=32768 -timeout=60 -print_final_stats=1 -artifact_prefix=$(OUT)/ \
		$(OUT)/inputs

# The inputs include whatever the fuzzer has found.
test-processors: $(OUT)/replay-x86 $(OUT)/replay-arm $(OUT)/inputs
	$(OUT)/replay-x86 $(OUT)/inputs/* > $(OUT)/x86.txt
	qemu-aarch64 $(OUT)/replay-arm $(OUT)/inputs/* > $(OUT)/arm.txt
	cmp $(OUT)/x86.txt $(OUT)/arm.txt && tail -1 $(OUT)/arm.txt
	$(PYTHON) tests/native/crop_hashes.py C > $(OUT)/avx2.txt
	qemu-x86_64 -cpu Nehalem $(PYTHON) tests/native/crop_hashes.py library > $(OUT)/no-avx2.txt
	cmp $(OUT)/avx2.txt $(OUT)/no-avx2.txt

$(OUT)/inputs:
	$(PYTHON) tests/native/jpegs.py $@ 400

# Tracing every comparison is slow, and the inputs have every marker already.
$(OUT)/fuzz: tests/native/fuzz.c $(SOURCES) | $(OUT)/inputs
	clang -O2 -g $(FLAGS) -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		-fno-sanitize-coverage=trace-cmp $< $(LOOPS) -ljpeg -lm -o $@

$(OUT)/replay-x86: tests/native/replay.c $(SOURCES) | $(OUT)/inputs
	gcc -O3 $(FLAGS) $< $(LOOPS) -lm -o $@

$(OUT)/replay-arm: tests/native/replay.c $(SOURCES) | $(OUT)/inputs
	aarch64-linux-gnu-gcc -O3 $(FLAGS) -static $< $(LOOPS) -lm -o $@
