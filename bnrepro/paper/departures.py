"""Where bnrepro departs from the paper, or fills in what it leaves open. The report and the docs list these."""

DEPARTURES = {
    "MNIST": [
        "The paper states no optimizer, rate or initial scale. We use plain SGD and zero biases. Our default rate and "
        "scale are fitted to the paper's curves. Only Figure 1's three claims rest on that fit, and each has controls "
        "that no fit touched.",
        "It says only that the input is binary. A pixel above 127 is lit.",
        "It does not say what its percentiles are taken over. By default we pool the training batches since the last "
        "row of the log. The plain preset takes the test images, in inference mode.",
        'It draws one "typical" unit. We draw the one with the median relative drift, and judge on all of them.',
        "It tests most of its claims on Inception, or argues them. We test those of section 3 on MNIST.",
    ],
    "BN": [
        "The paper gives no epsilon. Ours is PyTorch's 0.00001, on MNIST and in Inception too.",
        "Curves during training use moving averages, with a weight of 0.1 for a new batch. The evaluate command and "
        "the experiments use Algorithm 2's population statistics.",
    ],
    "Inception": [
        "Nothing was trained on ImageNet. The small preset has a quarter of the width and 64-pixel images, so its last "
        "feature maps are 2x2 where the paper's are 7x7. It has shifts in place of random crops.",
        "The small preset has He weights, a warm-up and ten times the paper's rates. Trial runs suggested its warm-up "
        "and its lengths, so it is no blind test.",
        "The stem's separable convolution is normalized once, after its 1x1 part. No BN or nonlinearity comes between "
        "its two parts, and the paper does not say whether it had one.",
        "The paper gives no momentum, full-size decay or crops. Ours are the GoogLeNet paper's: 0.9, 4% every 8 "
        "epochs, and 8% to 100% of the area.",
        "The L2 weight and LRN are those of Caffe's GoogLeNet: 0.0002, on convolution and linear weights only; and a "
        "size of 5, alpha 0.0001 and beta 0.75, after the first pool and before the second.",
        "At full size the weights are Xavier's as Caffe has them, with a variance of 1 / fan-in. We chose "
        "that after a trial in which Glorot's own form gave BN-x30 a lower accuracy.",
        "Photometric distortion is TF-Slim's: brightness by up to 32/255, and saturation and contrast by up to half. "
        "For the paper's weaker distortion we halve each.",
        "Figure 5 contradicts itself. Its pool projections of 128 in modules 4c and 4d would make 608 channels where "
        "it says 576, so we use 96, as TF-Slim does. It lists 3c and 4e at their input size. And it gives 11,188,288 "
        "parameters with BN and 11,178,336 without, where the text says 13.6 million.",
        "The paper trains asynchronously on many machines. Our steps are synchronous, and multiply in bf16 where the "
        "hardware has it.",
        "The paper's ensemble has six modified BN-x30 networks. Ours has the members that Figure 4 names.",
    ],
    "Judging": [
        "Figure 3's target is 72.2% or Inception's best. A best value is a lucky one, so verdicts use a "
        "running median of three evaluations and a target one point under the baseline's median best.",
        "The tuned race, the controls and the intervals are ours. The paper has one run of each network.",
    ],
}
