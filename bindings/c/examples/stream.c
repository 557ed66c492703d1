// Streams a reply to stdout.
//
//     cc stream.c $(pkg-config --cflags --libs redraft) -o stream && ./stream [MODEL]

#include <redraft.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(RedraftError *error) {
    if (error) {
        fprintf(stderr, "%s: %s\n", error->kind, error->message);
        redraft_error_free(error);
        exit(1);
    }
}

int main(int argc, char **argv) {
    RedraftEngine *engine;
    check(argc > 1 ? redraft_engine_new(argv[1], NULL, &engine) : redraft_engine_demo(NULL, &engine));

    const char *request = "{\"chat\": [{\"role\": \"user\", \"content\": \"Write the 7 times table up to 9.\"}],"
                          " \"max_tokens\": 200, \"speculation\": {\"draft_len\": 7}}";
    RedraftStream *stream;
    check(redraft_stream_new(engine, request, &stream));
    for (;;) {
        RedraftEvent *event;
        check(redraft_stream_next(stream, &event));
        if (!event) break;
        if (strcmp(event->kind, "text") == 0) {
            fwrite(event->text, 1, event->text_length, stdout);
            fflush(stdout);
        }
        redraft_event_free(event);
    }
    putchar('\n');
    redraft_stream_free(stream);
    redraft_engine_free(engine);
}
