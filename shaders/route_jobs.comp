#version 460
// Sorts all choices by expert, in one workgroup. The order within an expert may vary: no sum depends on it.
#include "include/common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Parameters {
    GROUP_RANGE;
    uint choices;
    uint experts;
};

#include "include/routing.glsl"

layout(binding = 1) buffer Routing { uint routing[]; };

shared uint counts[512];
shared uint places[512];

void main() {
    for (uint expert = LANE; expert < experts; expert += gl_WorkGroupSize.x) counts[expert] = 0;
    barrier();
    for (uint choice = LANE; choice < choices; choice += gl_WorkGroupSize.x) atomicAdd(counts[routing[choice]], 1);
    barrier();

    // Each invocation takes a run of experts, after adding up the runs before it.
    uint run = (experts + gl_WorkGroupSize.x - 1) / gl_WorkGroupSize.x;
    uint first = min(LANE * run, experts), place = 0, job = 0;
    for (uint expert = 0; expert < first; expert++) {
        place += counts[expert];
        job += (counts[expert] + JOB_ROWS - 1) / JOB_ROWS;
    }
    for (uint expert = first; expert < min(first + run, experts); expert++) {
        places[expert] = place;
        for (uint done = 0; done < counts[expert]; done += JOB_ROWS, job++) {
            routing[job_at(choices, job)] = expert;
            routing[job_at(choices, job) + 1] = place + done;
            routing[job_at(choices, job) + 2] = min(counts[expert] - done, JOB_ROWS);
        }
        place += counts[expert];
    }
    if (LANE == gl_WorkGroupSize.x - 1) routing[job_count_at(choices)] = job;
    barrier();
    for (uint choice = LANE; choice < choices; choice += gl_WorkGroupSize.x) {
        routing[order_at(choices) + atomicAdd(places[routing[choice]], 1)] = choice;
    }
}
