// A workgroup in which each lane takes four elements of one head: 64 lanes, or 128 for the largest heads.

layout(local_size_x_id = 1) in;
// Not gl_WorkGroupSize.x: older MoltenVK cannot size an array by that.
layout(constant_id = 1) const uint HEAD_LANES = 64;
#define WORKGROUP_LANES HEAD_LANES
