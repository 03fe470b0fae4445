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
        "The paper gives no epsilon. Ours is PyTorch's 0.00001, on MNIST and in Inception too. TF-Slim's Inception "
        "has 0.001.",
        "Curves during training use moving averages. A new batch has PyTorch's weight of 0.1 in those, where TF-Slim "
        "gives it 0.0003. The evaluate command and the experiments use Algorithm 2's population statistics.",
    ],
    "Inception": [
        "Nothing was trained on ImageNet. The small preset has a quarter of the width and 64-pixel images, so its last "
        "feature maps are 2x2 where the paper's are 7x7. It has shifts in place of random crops.",
        "The small preset has He weights, a warm-up and ten times the paper's rates. Trial runs suggested its warm-up "
        "and its lengths, so it is no blind test.",
        "The paper trained asynchronously, on 10 replicas with 5 concurrent steps each, so a gradient came about 49 "
        "updates late. Our steps are synchronous by default. With --staleness, every gradient is equally late, and "
        "BN's moving averages are never late.",
        "The side tower is as the paper's conference version describes it. That does not say what lies between its "
        "layers. We put the variant's normalization and nonlinearity after both hidden ones, and no dropout. In the "
        "small preset its pool is 2x2, where the paper's is 5x5.",
        "The stem's separable convolution is normalized once, after its 1x1 part. No BN or nonlinearity comes between "
        "its two parts, and the paper does not say whether it had one.",
        "The paper gives no momentum, full-size decay or crops. Ours are the GoogLeNet paper's: 0.9, 4% every 8 "
        "epochs, and 8% to 100% of the area.",
        "The paper does not give the input's scale. We subtract 127.5 from each pixel, where Caffe's GoogLeNet "
        "subtracts the mean. At full size we then keep Caffe's scale, and the small preset divides by 63.75.",
        "The L2 weight and LRN are those of Caffe's GoogLeNet: 0.0002, on convolution and linear weights only; and a "
        "size of 5, alpha 0.0001 and beta 0.75, after the first pool and before the second. Where we divide the "
        "pixels and have no normalization, alpha is multiplied by the square of the divisor.",
        "At full size the weights are Xavier's as Caffe has them, with a variance of 1 / fan-in. We chose "
        "that after a trial in which Glorot's own form gave BN-x30 a lower accuracy. Our biases start at 0, and "
        "Caffe's at 0.2.",
        "We do not average the weights over time. GoogLeNet's final model was such an average, and this paper does "
        "not say whether its models were.",
        "The paper says only that without thorough shuffling, the same examples always share a batch. We model that "
        "as batches that keep their members, and change their order in each epoch.",
        "Photometric distortion is TF-Slim's: brightness by up to 32/255, and saturation and contrast by up to half. "
        "For the paper's weaker distortion we halve each.",
        "Figure 5 has slips. Its pool projections of 128 in modules 4c and 4d would make 608 channels where it says "
        "576, so we use 96, as TF-Slim does. It lists 3c and 4e at their input size.",
        "Training multiplies in bf16 where the hardware has it. Our own results are in fp32.",
        "The paper's ensemble has six modified BN-x30 networks. Ours has the members that Figure 4 names.",
    ],
    "Judging": [
        "The paper's 72.2% is its Inception's best. We keep that target on Imagenette, though our Inception goes on "
        "past it, which may be kinder to BN. On other data the target is a point under Inception's median best.",
        "A single best value is a lucky one, so we read steps and accuracy off a running median of three evaluations.",
        "The tuned race, the controls and the intervals are ours. The paper has one run of each network.",
    ],
}
