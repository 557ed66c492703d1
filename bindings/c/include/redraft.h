/* Redraft: exact speculative decoding for local language models. docs/c.md is the manual.
 *
 * A function that can fail returns NULL, or else an error for redraft_error_free. It gives its result through its last
 * parameter, which it sets to NULL or false if it fails. Each result has one function that frees it, and those take NULL.
 *
 * Strings are UTF-8, and end in a zero byte. A string that is not UTF-8 is an error, and so is a null pointer where
 * nothing else is said. Any other pointer must be valid for the call; the library keeps none.
 *
 * Any thread may call any function at any time, except on something that is being freed.
 */

#ifndef REDRAFT_H
#define REDRAFT_H

/* Written by cbindgen. To write it again: REDRAFT_WRITE_HEADER=1 cargo test --workspace --test header */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A loaded model that serves requests, as many at once as it has slots.
typedef struct RedraftEngine RedraftEngine;

// A running request. Its events wait in memory until they are read.
typedef struct RedraftStream RedraftStream;

// Owns the strings of an event or an error.
typedef struct RedraftStrings RedraftStrings;

// Why a call failed. Only the library makes one, and it must not be changed.
typedef struct RedraftError {
    // For a program to act on, such as "invalid_input", "too_long" or "busy".
    const char *kind;
    // For a person.
    const char *message;
    // An object with those two, and the `tokens` and `text` that had been generated.
    const char *json;
    // Private.
    struct RedraftStrings *strings;
} RedraftError;

// One item of a stream. Only the library makes one, and it must not be changed.
typedef struct RedraftEvent {
    // "text", "reasoning", "token", "tool_call", "done" and others. Skip those that you do not know.
    const char *kind;
    // The piece of an event that is text: "text", "reasoning" or "tool_call_arguments". It is otherwise empty.
    const char *text;
    // The bytes in `text`, in which a model may have written a zero.
    size_t text_length;
    // All that the event carries. For "done", that is the reply.
    const char *json;
    // Private.
    struct RedraftStrings *strings;
} RedraftEvent;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Loads a GGUF file, a Hugging Face folder or "hf:OWNER/REPO". `options` is NULL, or JSON such as
// {"drafter": "auto", "slots": 4}.
struct RedraftError *redraft_engine_new(const char *model, const char *options, struct RedraftEngine **engine);

// Loads the built-in toy model and its drafter, for tests. `options` may be NULL.
struct RedraftError *redraft_engine_demo(const char *options, struct RedraftEngine **engine);

// Gives up an engine. Its streams go on, and its memory is freed with the last of them.
void redraft_engine_free(struct RedraftEngine *engine);

// Says in JSON what is loaded, and where. A user should be shown its `notes`.
struct RedraftError *redraft_engine_info(const struct RedraftEngine *engine, char **info);

// Says in JSON how many replies are `active` and `queued`. It fails if the engine takes no requests.
struct RedraftError *redraft_engine_status(const struct RedraftEngine *engine, char **status);

// Generates a whole reply, in JSON. `request` is JSON such as
// {"chat": [{"role": "user", "content": "Hello"}], "max_tokens": 99}.
struct RedraftError *redraft_generate(const struct RedraftEngine *engine, const char *request, char **reply);

// Runs a request plain and drafted, compares the bits of every logit, and gives the `plain` and `drafted` replies in
// JSON. The error is a "mismatch" if they differ, and also if nothing was drafted or rolled back.
struct RedraftError *redraft_check_drafted_equals_plain(const struct RedraftEngine *engine,
                                                        const char *request,
                                                        char **comparison);

// Frees an error and its strings.
void redraft_error_free(struct RedraftError *error);

// Queues a request, as redraft_generate takes it, and returns without waiting for the reply.
struct RedraftError *redraft_stream_new(const struct RedraftEngine *engine,
                                        const char *request,
                                        struct RedraftStream **stream);

// Waits for the next event. After "done" or an error, the event is NULL.
struct RedraftError *redraft_stream_next(const struct RedraftStream *stream, struct RedraftEvent **event);

// Says whether redraft_stream_next would return at once, and waits up to `milliseconds` for that.
struct RedraftError *redraft_stream_ready(const struct RedraftStream *stream, uint32_t milliseconds, bool *ready);

// Returns at once. The stream then ends with "done" and the reply so far, whose `finish_reason` is "cancelled".
struct RedraftError *redraft_stream_cancel(const struct RedraftStream *stream);

// Frees a stream. If its reply is still running, that is cancelled.
void redraft_stream_free(struct RedraftStream *stream);

// Frees an event and its strings.
void redraft_event_free(struct RedraftEvent *event);

// The library's version, such as "1.2.3". It is not to be freed.
const char *redraft_version(void);

// Frees JSON that a function has given as a `char *`. Its length must be as it was.
void redraft_string_free(char *string);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* REDRAFT_H */
