"""The ranks of a job: how they find each other, agree, exchange messages and measure their hardware."""
