# Builds the targets into OUT, for tools/fuzz and for test_replay.py. Run it from the project's root.
# With ENGINE=libfuzzer they fuzz, which takes clang. Otherwise they replay the files that they are given.

HERE := tests/fuzz
CORE := $(wildcard cext/base/*.c cext/buffer/*.c cext/mq/*.c cext/mq/*/*.c cext/net/link*.c) \
	cext/net/bypass.c cext/net/spin.c cext/net/turns.c
HEADERS := $(wildcard cext/*/*.h cext/mq/*/*.h $(HERE)/*.h)
TARGETS := $(addprefix $(OUT)/,frames records logs answers cluster nats)
FLAGS := -std=gnu11 -D_GNU_SOURCE -g -Wall -Wextra -Werror -pthread -fno-strict-aliasing -Icext \
	-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

ifeq ($(ENGINE),libfuzzer)
FLAGS += -O1 -fsanitize=fuzzer
else
$(TARGETS): $(OUT)/$(HERE)/replay.o
endif

.DEFAULT_GOAL := all
.PHONY: all
all: $(TARGETS)

$(OUT)/frames: $(addprefix $(OUT)/$(HERE)/,peer.o play.o reactor.o scene_broker.o \
	scene_buffers.o scene_streams.o)
$(OUT)/cluster: $(addprefix $(OUT)/$(HERE)/,peer.o play.o reactor.o scene_copies.o \
	scene_relay.o scene_trunks.o)
$(OUT)/cluster: LINKING := -Wl,--wrap=rb_signal_wait
$(OUT)/logs $(OUT)/nats: $(OUT)/$(HERE)/reactor.o
$(OUT)/answers: $(addprefix $(OUT)/$(HERE)/,peer.o reactor.o)
$(OUT)/$(HERE)/logs.o: cext/mq/log/cursor.c

$(TARGETS): $(OUT)/%: $(OUT)/$(HERE)/%.o $(OUT)/core.a
	$(CC) $(FLAGS) $(LINKING) $(filter %.o,$^) $(OUT)/core.a -o $@

$(OUT)/core.a: $(CORE:%.c=$(OUT)/%.o)
	rm -f $@
	$(AR) rcs $@ $^

$(OUT)/%.o: %.c $(HEADERS) $(HERE)/Makefile
	mkdir -p $(@D)
	$(CC) $(FLAGS) -c $< -o $@
