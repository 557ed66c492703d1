// Uses every function of the header, as a C program does. Run it from the repository's root.
// With --leak it leaves an error unfreed, to show that the sanitizer sees the library's memory.

#include <pthread.h>
#include <redraft.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STORY "\"chat\": [{\"role\": \"user\", \"content\": \"Tell a story about Ada the fox in the forest.\"}]"
#define ENDLESS "{" STORY ", \"ignore_eos\": true, \"speculation\": {\"draft_len\": 0}}"
// A Vulkan driver has leaks of its own.
#define ON_THE_CPU "\"backend\": \"cpu\", \"threads\": 1"

#define EXPECT(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) expect_error(__LINE__, call, NULL, NULL)
#define FAILS(call, kind, cause) expect_error(__LINE__, call, kind, cause)

static void fail(int line, const char *what) {
    fprintf(stderr, "interface.c:%d: %s\n", line, what);
    exit(1);
}

static void expect_error(int line, RedraftError *error, const char *kind, const char *cause) {
    if (!error && kind) fail(line, "the call did not fail");
    if (error && !(kind && strcmp(error->kind, kind) == 0 && strstr(error->message, cause) && strstr(error->json, kind)))
        fail(line, error->json);
    redraft_error_free(error);
}

typedef struct {
    char text[1 << 16];
    size_t length;
    RedraftEvent *done;
} Read;

// The caller frees `done`.
static void read_to_the_end(RedraftStream *stream, Read *read) {
    memset(read, 0, sizeof *read);
    for (;;) {
        RedraftEvent *event;
        OK(redraft_stream_next(stream, &event));
        if (!event) break;
        EXPECT(!read->done && read->length + event->text_length < sizeof read->text);
        EXPECT(event->text[event->text_length] == 0);
        memcpy(read->text + read->length, event->text, event->text_length);
        read->length += event->text_length;
        if (strcmp(event->kind, "done") == 0) read->done = event;
        else redraft_event_free(event);
    }
    EXPECT(read->done);
}

static void run(RedraftEngine *engine, const char *request, Read *read) {
    RedraftStream *stream;
    OK(redraft_stream_new(engine, request, &stream));
    read_to_the_end(stream, read);
    redraft_stream_free(stream);
}

static void a_drafted_stream_equals_a_plain_one(RedraftEngine *engine) {
    Read plain, drafted;
    run(engine, "{" STORY ", \"max_tokens\": 60, \"speculation\": {\"draft_len\": 0}}", &plain);
    run(engine, "{" STORY ", \"max_tokens\": 60, \"speculation\": {\"draft_len\": 7}}", &drafted);
    EXPECT(strstr(plain.text, "Ada the fox lived in the forest.") == plain.text);
    EXPECT(strcmp(plain.text, drafted.text) == 0);
    EXPECT(strstr(plain.done->json, "\"drafted\":0,") && strstr(plain.done->json, "\"tokens_per_round\":1.0,"));
    EXPECT(strstr(drafted.done->json, "\"drafter\":\"dflash\""));
    redraft_event_free(plain.done);
    redraft_event_free(drafted.done);
}

static void every_logit_is_compared(RedraftEngine *engine) {
    char *comparison;
    OK(redraft_check_drafted_equals_plain(engine, "{" STORY ", \"max_tokens\": 100}", &comparison));
    EXPECT(strstr(comparison, "{\"plain\":{\"text\":\"Ada") && strstr(comparison, "\"drafted\":{\"text\":\"Ada"));
    redraft_string_free(comparison);
    FAILS(redraft_check_drafted_equals_plain(engine, "{" STORY ", \"max_tokens\": 1}", &comparison), "mismatch",
          "nothing was drafted");
    EXPECT(!comparison);
}

static void a_constrained_reply_may_hold_a_zero(RedraftEngine *engine) {
    const char *request = "{" STORY ", \"choice\": [\"a\\u0000\xc3\xa9\"]}";
    Read read;
    run(engine, request, &read);
    EXPECT(read.length == 4 && memcmp(read.text, "a\0\xc3\xa9", 4) == 0);
    redraft_event_free(read.done);
    char *reply;
    OK(redraft_generate(engine, request, &reply));
    EXPECT(strstr(reply, "{\"text\":\"a\\u0000\xc3\xa9\""));
    redraft_string_free(reply);
}

static void *cancel(void *stream) {
    OK(redraft_stream_cancel(stream));
    return NULL;
}

static void a_reply_is_cancelled_or_freed(RedraftEngine *engine) {
    RedraftStream *running, *waiting, *refused;
    bool ready;
    OK(redraft_stream_new(engine, ENDLESS, &running));
    OK(redraft_stream_ready(running, 60000, &ready));
    EXPECT(ready);
    OK(redraft_stream_new(engine, ENDLESS, &waiting));
    OK(redraft_stream_ready(waiting, 10, &ready));
    EXPECT(!ready);
    FAILS(redraft_stream_new(engine, ENDLESS, &refused), "busy", "the queue is full");
    EXPECT(!refused);
    char *status;
    OK(redraft_engine_status(engine, &status));
    EXPECT(strstr(status, "\"active\":1,\"queued\":1"));
    redraft_string_free(status);

    // Freeing the first gives its slot to the second, which another thread cancels while this one reads.
    redraft_stream_free(running);
    for (bool has_text = false; !has_text;) {
        RedraftEvent *event;
        OK(redraft_stream_next(waiting, &event));
        has_text = strcmp(event->kind, "text") == 0;
        redraft_event_free(event);
    }
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, cancel, waiting) == 0);
    Read read;
    read_to_the_end(waiting, &read);
    EXPECT(pthread_join(thread, NULL) == 0);
    EXPECT(strstr(read.done->json, "\"finish_reason\":\"cancelled\"") && strstr(read.done->json, "{\"text\":\"A"));
    redraft_event_free(read.done);
    redraft_stream_free(waiting);
}

static void bad_input_is_an_error(RedraftEngine *engine) {
    const char *invalid = "invalid_input", *good = "{" STORY "}", *latin = "{\"text\": \"caf\xe9\"}";
    RedraftEngine *other = engine;
    RedraftStream *stream;
    RedraftEvent *event;
    char *json;
    bool ready;
    FAILS(redraft_engine_new(NULL, NULL, &other), invalid, "`model` is a null pointer");
    EXPECT(!other);
    FAILS(redraft_engine_new("caf\xe9", NULL, &other), invalid, "`model` is not UTF-8");
    FAILS(redraft_engine_new("no-such-model", NULL, &other), "load", "no-such-model");
    FAILS(redraft_engine_new("no-such-model", NULL, NULL), invalid, "`engine` is a null pointer");
    FAILS(redraft_engine_demo(NULL, NULL), invalid, "`engine` is a null pointer");
    FAILS(redraft_engine_demo(latin, &other), invalid, "`options` is not UTF-8");
    FAILS(redraft_engine_demo("{\"slots\": \"4\"}", &other), invalid, "the options: slots: invalid type");
    FAILS(redraft_engine_info(NULL, &json), invalid, "`engine` is a null pointer");
    FAILS(redraft_engine_info(engine, NULL), invalid, "`info` is a null pointer");
    FAILS(redraft_engine_status(NULL, &json), invalid, "`engine` is a null pointer");
    FAILS(redraft_engine_status(engine, NULL), invalid, "`status` is a null pointer");
    FAILS(redraft_generate(NULL, good, &json), invalid, "`engine` is a null pointer");
    FAILS(redraft_generate(engine, NULL, &json), invalid, "`request` is a null pointer");
    FAILS(redraft_generate(engine, good, NULL), invalid, "`reply` is a null pointer");
    FAILS(redraft_generate(engine, latin, &json), invalid, "`request` is not UTF-8");
    FAILS(redraft_generate(engine, "", &json), invalid, "EOF while parsing");
    FAILS(redraft_generate(engine, "{" STORY "} }", &json), invalid, "trailing characters at line 1");
    FAILS(redraft_generate(engine, "{" STORY ", \"max_token\": 1}", &json), invalid, "unknown field `max_token`");
    FAILS(redraft_generate(engine, "{\"tokens\": [99999]}", &json), invalid, "99999");
    FAILS(redraft_check_drafted_equals_plain(NULL, good, &json), invalid, "`engine` is a null pointer");
    FAILS(redraft_check_drafted_equals_plain(engine, latin, &json), invalid, "`request` is not UTF-8");
    FAILS(redraft_check_drafted_equals_plain(engine, good, NULL), invalid, "`comparison` is a null pointer");
    FAILS(redraft_stream_new(NULL, good, &stream), invalid, "`engine` is a null pointer");
    FAILS(redraft_stream_new(engine, latin, &stream), invalid, "`request` is not UTF-8");
    FAILS(redraft_stream_new(engine, good, NULL), invalid, "`stream` is a null pointer");
    FAILS(redraft_stream_next(NULL, &event), invalid, "`stream` is a null pointer");
    FAILS(redraft_stream_ready(NULL, 0, &ready), invalid, "`stream` is a null pointer");
    FAILS(redraft_stream_cancel(NULL), invalid, "`stream` is a null pointer");
    OK(redraft_stream_new(engine, good, &stream));
    FAILS(redraft_stream_next(stream, NULL), invalid, "`event` is a null pointer");
    FAILS(redraft_stream_ready(stream, 0, NULL), invalid, "`ready` is a null pointer");
    redraft_stream_free(stream);

    redraft_engine_free(NULL);
    redraft_stream_free(NULL);
    redraft_event_free(NULL);
    redraft_error_free(NULL);
    redraft_string_free(NULL);
}

static void a_stream_outlives_its_engine_from_files(void) {
    RedraftEngine *engine;
    RedraftStream *stream;
    char *info;
    OK(redraft_engine_new("fixtures/pair/target", "{" ON_THE_CPU ", \"drafter\": \"fixtures/pair/dflash2\"}", &engine));
    OK(redraft_engine_info(engine, &info));
    EXPECT(strstr(info, "\"drafter\":\"dflash2\"") && strstr(info, "\"backend\":\"cpu\""));
    redraft_string_free(info);
    OK(redraft_stream_new(engine, "{" STORY ", \"stop\": \".\"}", &stream));
    redraft_engine_free(engine);
    Read read;
    read_to_the_end(stream, &read);
    EXPECT(strcmp(read.text, "Ada the fox lived in the forest") == 0);
    redraft_event_free(read.done);
    redraft_stream_free(stream);
}

static void *leak(void *unused) {
    redraft_stream_cancel(NULL);
    return unused;
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "--leak") == 0) {
        // On a thread, so that no stale pointer stays on a stack.
        pthread_t thread;
        return pthread_create(&thread, NULL, leak, NULL) || pthread_join(thread, NULL);
    }
    EXPECT(strcmp(redraft_version(), EXPECTED_VERSION) == 0);
    RedraftEngine *engine;
    OK(redraft_engine_demo("{" ON_THE_CPU ", \"slots\": 1, \"queue\": 1}", &engine));
    a_drafted_stream_equals_a_plain_one(engine);
    every_logit_is_compared(engine);
    a_constrained_reply_may_hold_a_zero(engine);
    a_reply_is_cancelled_or_freed(engine);
    bad_input_is_an_error(engine);
    redraft_engine_free(engine);
    a_stream_outlives_its_engine_from_files();
}
